#include "client/session/exchange.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "rpc/status.h"
#include "shard/errors.h"
#include "tiepoint/v1/coordinator.grpc.pb.h"

namespace tiepoint {
namespace {

constexpr size_t kUploadChunk = 1 << 20;
// The call itself may be what brings the daemon down.
constexpr int kMostRestarts = 10;

}  // namespace

Session::Exchange::Exchange(Session& session, v1::Arrive arrive, const Declaration* declaration,
                            const WaitOptions& wait)
    : session_(session),
      attendance_(session.attendance_),
      arrive_(std::move(arrive)),
      declaration_(declaration),
      patience_(wait, session.options_.timeout) {
  arrive_.set_timeout_ms(
      absl::ToInt64Milliseconds(absl::Ceil(patience_.timeout(), absl::Milliseconds(1))));
}

absl::StatusOr<v1::Verdict> Session::Exchange::Run() {
  for (;;) {
    std::optional<v1::Verdict> verdict = ReadNews();
    if (!verdict) {
      absl::StatusOr<std::optional<v1::Verdict>> recalled = CatchUp();
      if (!recalled.ok()) return WithoutVerdict(recalled.status());
      verdict = *std::move(recalled);
    }
    if (verdict) {
      const absl::Status status = FromProto(verdict->status());
      if (!status.ok())
        return absl::IsCancelled(aborted_) && absl::IsAborted(status) ? aborted_ : status;
      attendance_.NoteSuccess(*verdict);
      return *std::move(verdict);
    }
    if (session_.IsHopeless()) return WithoutVerdict(attendance_.lost());
    if (!aborted_.ok() && patience_.Idle() > kGrace) return WithoutVerdict(aborted_);
    if (patience_.Idle() > patience_.timeout() + kGrace) {
      const absl::Status silence = Silence();
      Abort(silence);
      return WithoutVerdict(silence);
    }
    Abort(patience_.CheckInterrupt());
    if (!Work()) attendance_.Wait(kPollInterval);
  }
}

std::optional<v1::Verdict> Session::Exchange::ReadNews() {
  while (std::optional<v1::AttendResponse> response = attendance_.Receive()) {
    if (response->has_verdict()) return std::move(*response->mutable_verdict());
    if (!aborted_.ok()) continue;
    patience_.NoteProgress();
    if (response->has_void_attempt() && response->void_attempt() == attempt_) {
      report_.reset();
      sender_.reset();
    }
    if (!response->has_assignment() || declaration_ == nullptr ||
        response->assignment().attempt() == attempt_)
      continue;
    attempt_ = response->assignment().attempt();
    report_.reset();
    sender_.reset();
    sender_ =
        std::make_unique<Sender>(session_.writers_, attendance_.doorbell(), declaration_->fragments,
                                 std::move(*response->mutable_assignment()), patience_.timeout());
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<v1::Verdict>> Session::Exchange::CatchUp() {
  if (!attendance_.connected() || epoch_ == attendance_.epoch()) return std::nullopt;
  if (incarnation_ != attendance_.joined().incarnation()) {
    sender_.reset();
    report_.reset();
    if (!reported_attempt_.empty()) {
      absl::StatusOr<std::optional<v1::Verdict>> recalled = Recall();
      if (IsConnectionLost(recalled.status()) || absl::IsDeadlineExceeded(recalled.status()))
        return std::nullopt;
      if (!recalled.ok() || recalled->has_value()) return recalled;
      reported_attempt_.clear();
    }
    if (!incarnation_.empty() && ++restarts_ > kMostRestarts) {
      return absl::UnavailableError(absl::StrCat(attendance_.connection().peer(), " has restarted ",
                                                 restarts_, " times during this call"));
    }
    incarnation_ = attendance_.joined().incarnation();
  }
  epoch_ = attendance_.epoch();
  SendArrive();
  SendReport();
  if (!aborted_.ok()) SendAbort();
  return std::nullopt;
}

absl::StatusOr<std::optional<v1::Verdict>> Session::Exchange::Recall() {
  const Connection& connection = attendance_.connection();
  v1::RecallRequest request;
  request.set_run(attendance_.join().run());
  request.set_name(arrive_.save().name());
  request.set_attempt(reported_attempt_);
  grpc::ClientContext context;
  const absl::Duration limit = std::min(patience_.timeout(), absl::Seconds(30));
  connection.Prepare(context, limit);
  v1::RecallResponse response;
  const absl::Status status = FromGrpc(
      v1::CoordinatorService::Stub(connection.channel()).Recall(&context, request, &response),
      connection.peer());
  if (absl::IsDeadlineExceeded(status)) patience_.AddIdle(limit);
  TP_RETURN_IF_ERROR(status);
  if (!response.has_checkpoint()) return std::nullopt;
  v1::Verdict verdict;
  *verdict.mutable_checkpoint() = std::move(*response.mutable_checkpoint());
  return verdict;
}

void Session::Exchange::SendArrive() {
  if (declaration_ != nullptr) {
    const bool same =
        session_.upload_epoch_ == epoch_ && session_.uploaded_layout_ == declaration_->layout;
    arrive_.mutable_save()->set_same_layout(same);
    if (!same) session_.uploaded_layout_ = declaration_->layout;
    session_.upload_epoch_ = epoch_;
    std::string_view layout = same ? std::string_view() : declaration_->layout;
    std::string_view values = declaration_->values;
    while (!layout.empty() || !values.empty()) {
      v1::AttendRequest request;
      v1::Upload& upload = *request.mutable_upload();
      upload.set_layout(layout.substr(0, kUploadChunk));
      upload.set_values(values.substr(0, kUploadChunk));
      layout.remove_prefix(upload.layout().size());
      values.remove_prefix(upload.values().size());
      attendance_.Send(std::move(request));
    }
  }
  v1::AttendRequest request;
  *request.mutable_arrive() = arrive_;
  attendance_.Send(std::move(request));
}

void Session::Exchange::SendReport() {
  if (!report_ || !attendance_.connected() || epoch_ != attendance_.epoch()) return;
  reported_attempt_ = report_->attempt();
  v1::AttendRequest request;
  *request.mutable_report() = *report_;
  attendance_.Send(std::move(request));
}

bool Session::Exchange::Work() {
  if (sender_ == nullptr) return false;
  const absl::StatusOr<Sender::Step> step = sender_->Advance();
  if (!step.ok()) {
    Abort(step.status());
  } else if (*step == Sender::Step::kWorked || *step == Sender::Step::kRepeated) {
    if (*step == Sender::Step::kWorked) session_.SendProgress();
    return true;
  } else if (*step == Sender::Step::kDone) {
    report_ = sender_->report();
    sender_.reset();
    SendReport();
  }
  return false;
}

void Session::Exchange::Abort(const absl::Status& cause) {
  if (cause.ok() || !aborted_.ok()) return;
  aborted_ = cause;
  sender_.reset();
  if (reported_attempt_.empty()) report_.reset();
  patience_.NoteProgress();
  if (epoch_ == attendance_.epoch()) SendAbort();
}

void Session::Exchange::SendAbort() {
  v1::AttendRequest request;
  *request.mutable_abort() = ToProto(aborted_);
  attendance_.Send(std::move(request));
}

absl::Status Session::Exchange::Silence() const {
  const std::string waited = absl::FormatDuration(patience_.timeout());
  if (!attendance_.connected())
    return InContext(absl::StrCat("tried for ", waited), attendance_.lost());
  return absl::DeadlineExceededError(
      absl::StrCat("no answer from ", attendance_.connection().peer(), " for ", waited));
}

absl::Status Session::Exchange::WithoutVerdict(const absl::Status& cause) const {
  if (reported_attempt_.empty()) return cause;
  return OutcomeUnknownError(
      absl::StrCat("checkpoint ", Quote(arrive_.save().name()),
                   " may or may not have been committed; list the run to see: ", cause.message()));
}

}  // namespace tiepoint
