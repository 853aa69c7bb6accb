#include "client/session/collective_call.h"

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
#include "shard/limits.h"
#include "shard/plan/outline.h"
#include "tiepoint/shard/errors.h"
#include "tiepoint/v1/coordinator.grpc.pb.h"

namespace tiepoint {
namespace {

constexpr size_t kUploadChunk = 1 << 20;
// How many restarts of the daemon one call outlasts. The call itself may be what brings it down.
constexpr int kMostRestarts = 10;

}  // namespace

v1::NanReport NanReportOf(const Declaration& declaration, const NanFinder& found) {
  v1::NanReport nan;
  const auto add = [&](auto& list, int number) {
    if (list.size() == kMaxNanNames) return;
    v1::NanReport::Parameter& tensor = *list.Add();
    tensor.set_part(declaration.parameters[number].first);
    tensor.set_name(declaration.parameters[number].second);
  };
  const auto is_optimizers = [&](int number) {
    return declaration.parameters[number].first == kStatePart;
  };
  for (const int number : found.nans)
    add(is_optimizers(number) ? *nan.mutable_optimizer_tensors() : *nan.mutable_parameters(),
        number);
  for (const int number : found.infinities) {
    if (!is_optimizers(number)) add(*nan.mutable_infinite(), number);
  }
  return nan;
}

CollectiveCall::CollectiveCall(CoordinatorStream& stream, SaveLinks& links, v1::Arrive arrive,
                               const Declaration* declaration, const WaitOptions& wait,
                               absl::Duration default_timeout)
    : stream_(stream),
      links_(links),
      arrive_(std::move(arrive)),
      declaration_(declaration),
      timer_(wait, default_timeout) {
  arrive_.set_timeout_ms(
      absl::ToInt64Milliseconds(absl::Ceil(timer_.timeout(), absl::Milliseconds(1))));
  stream_.PaceProgressFor(timer_.timeout());
}

absl::StatusOr<v1::Verdict> CollectiveCall::Run() {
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
      stream_.NoteSuccess(*verdict);
      return *std::move(verdict);
    }
    if (stream_.IsHopeless()) return WithoutVerdict(stream_.lost());
    if (!aborted_.ok() && timer_.Idle() > kGrace) return WithoutVerdict(aborted_);
    if (timer_.Idle() > timer_.timeout() + kGrace) {
      const absl::Status silence = Silence();
      Abort(silence);
      return WithoutVerdict(silence);
    }
    Abort(timer_.CheckInterrupt());
    if (!Work()) stream_.Wait(kPollInterval);
  }
}

std::optional<v1::Verdict> CollectiveCall::ReadNews() {
  while (std::optional<v1::AttendResponse> response = stream_.Receive()) {
    if (response->has_verdict()) return std::move(*response->mutable_verdict());
    if (!aborted_.ok()) continue;
    timer_.NoteProgress();
    if (const v1::Progress& told = response->progress();
        told.bytes_total() > 0 && timer_.wait().on_progress)
      timer_.wait().on_progress(told.bytes_done(), told.bytes_total());
    if (response->wants_outline()) SendOutline();
    if (response->has_void_attempt() && response->void_attempt() == attempt_) {
      report_.reset();
      sender_.reset();
    }
    if (!response->has_assignment() || declaration_ == nullptr ||
        response->assignment().attempt() == attempt_)
      continue;
    attempt_ = response->assignment().attempt();
    is_survey_ = response->assignment().is_survey();
    report_.reset();
    sender_.reset();
    sender_ =
        std::make_unique<Sender>(links_.writers, stream_.wake(), declaration_->fragments,
                                 std::move(*response->mutable_assignment()), timer_.timeout());
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<v1::Verdict>> CollectiveCall::CatchUp() {
  if (!stream_.connected() || epoch_ == stream_.epoch()) return std::nullopt;
  if (incarnation_ != stream_.joined().incarnation()) {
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
      return absl::UnavailableError(absl::StrCat(stream_.connection().peer(), " has restarted ",
                                                 restarts_, " times during this call"));
    }
    incarnation_ = stream_.joined().incarnation();
  }
  epoch_ = stream_.epoch();
  SendArrive();
  SendReport();
  if (!aborted_.ok()) SendAbort();
  return std::nullopt;
}

absl::StatusOr<std::optional<v1::Verdict>> CollectiveCall::Recall() {
  const Connection& connection = stream_.connection();
  v1::RecallRequest request;
  request.set_run(stream_.join().run());
  request.set_name(arrive_.save().name());
  request.set_attempt(reported_attempt_);
  grpc::ClientContext context;
  const absl::Duration limit = std::min(timer_.timeout(), absl::Seconds(30));
  connection.Prepare(context, limit);
  v1::RecallResponse response;
  const absl::Status status = FromGrpc(
      v1::CoordinatorService::Stub(connection.channel()).Recall(&context, request, &response),
      connection.peer());
  if (absl::IsDeadlineExceeded(status)) timer_.AddIdle(limit);
  TP_RETURN_IF_ERROR(status);
  if (!response.has_checkpoint()) return std::nullopt;
  v1::Verdict verdict;
  *verdict.mutable_checkpoint() = std::move(*response.mutable_checkpoint());
  return verdict;
}

void CollectiveCall::SendArrive() {
  if (declaration_ != nullptr) {
    const bool same =
        links_.upload_epoch == epoch_ && links_.uploaded_layout == declaration_->layout;
    arrive_.set_same_layout(same);
    links_.upload_epoch = epoch_;
    if (!same) {
      links_.uploaded_layout = declaration_->layout;
      OutlinedLayout outlined = OutlinedLayout::Of(declaration_->layout);
      links_.outline = std::move(outlined.outline);
      Upload(outlined.own.SerializeAsString(), &v1::Upload::mutable_boxes);
    }
    Upload(declaration_->values, &v1::Upload::mutable_values);
  }
  v1::AttendRequest request;
  *request.mutable_arrive() = arrive_;
  stream_.Send(std::move(request));
}

void CollectiveCall::SendOutline() {
  Upload(links_.outline, &v1::Upload::mutable_outline);
  v1::AttendRequest request;
  request.mutable_upload()->set_ends_outline(true);
  stream_.Send(std::move(request));
}

void CollectiveCall::Upload(std::string_view bytes, std::string* (v1::Upload::*field)()) {
  for (size_t at = 0; at < bytes.size(); at += kUploadChunk) {
    v1::AttendRequest request;
    *(request.mutable_upload()->*field)() = bytes.substr(at, kUploadChunk);
    stream_.Send(std::move(request));
  }
}

v1::Report CollectiveCall::ReportOf(const Sender& sender) const {
  v1::Report report = sender.report();
  *report.mutable_nan() = NanReportOf(*declaration_, sender.nans());
  return report;
}

void CollectiveCall::SendReport() {
  if (!report_ || !stream_.connected() || epoch_ != stream_.epoch()) return;
  if (!is_survey_) {
    reported_attempt_ = report_->attempt();
    if (links_.before_report) links_.before_report(arrive_.save().name(), reported_attempt_);
  }
  v1::AttendRequest request;
  *request.mutable_report() = *report_;
  stream_.Send(std::move(request));
}

bool CollectiveCall::Work() {
  if (sender_ == nullptr) return false;
  const absl::StatusOr<Sender::Step> step = sender_->Advance();
  if (!step.ok()) {
    Abort(step.status());
  } else if (*step == Sender::Step::kWorked || *step == Sender::Step::kRepeated) {
    if (*step == Sender::Step::kWorked) stream_.SendProgress();
    return true;
  } else if (*step == Sender::Step::kDone) {
    report_ = ReportOf(*sender_);
    sender_.reset();
    SendReport();
  }
  return false;
}

void CollectiveCall::Abort(const absl::Status& cause) {
  if (cause.ok() || !aborted_.ok()) return;
  aborted_ = cause;
  sender_.reset();
  if (reported_attempt_.empty()) report_.reset();
  timer_.NoteProgress();
  if (epoch_ == stream_.epoch()) SendAbort();
}

void CollectiveCall::SendAbort() {
  v1::AttendRequest request;
  *request.mutable_abort() = ToProto(aborted_);
  stream_.Send(std::move(request));
}

absl::Status CollectiveCall::Silence() const {
  const std::string waited = absl::FormatDuration(timer_.timeout());
  if (!stream_.connected()) return InContext(absl::StrCat("tried for ", waited), stream_.lost());
  return absl::DeadlineExceededError(
      absl::StrCat("no answer from ", stream_.connection().peer(), " for ", waited));
}

absl::Status CollectiveCall::WithoutVerdict(const absl::Status& cause) const {
  if (reported_attempt_.empty()) return cause;
  return OutcomeUnknownError(
      absl::StrCat("checkpoint ", Quote(arrive_.save().name()),
                   " may or may not have been committed; list the run to see: ", cause.message()));
}

}  // namespace tiepoint
