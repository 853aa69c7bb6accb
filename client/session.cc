#include "client/session.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "client/patience.h"
#include "shard/errors.h"
#include "shard/status_macros.h"
#include "shard/status_proto.h"
#include "shard/text.h"
#include "tiepoint/v1/coordinator.grpc.pb.h"

namespace tiepoint {
namespace {

// The coordinator enforces the deadline, since it knows who is missing. A rank gives up by itself
// only this much later, and waits this long for the answer to an Abort or a Leave.
constexpr absl::Duration kGrace = absl::Seconds(2);
constexpr absl::Duration kProgressInterval = absl::Milliseconds(200);
constexpr size_t kUploadChunk = 1 << 20;

absl::Status Silence(const Connection& connection, absl::Duration waited) {
  return absl::DeadlineExceededError(
      absl::StrCat("no answer from ", connection.peer(), " for ", absl::FormatDuration(waited)));
}

}  // namespace

// One call, from its Arrive to its verdict.
class Session::Exchange {
 public:
  Exchange(Session& session, std::span<const Fragment> fragments, const WaitOptions& wait)
      : session_(session),
        fragments_(fragments),
        patience_(wait, session.connection_.options().timeout) {}

  absl::StatusOr<v1::Verdict> Run(v1::Arrive arrive) {
    ++session_.call_;
    if (arrive.has_save()) name_ = arrive.save().name();
    arrive.set_timeout_ms(
        absl::ToInt64Milliseconds(absl::Ceil(patience_.timeout(), absl::Milliseconds(1))));
    v1::AttendRequest request;
    *request.mutable_arrive() = std::move(arrive);
    session_.Send(std::move(request));

    for (;;) {
      if (std::optional<v1::Verdict> verdict = ReadNews()) {
        const absl::Status status = FromProto(verdict->status());
        if (status.ok()) return *std::move(verdict);
        return absl::IsCancelled(aborted_) && absl::IsAborted(status) ? aborted_ : status;
      }
      if (const std::optional<absl::Status> end = session_.stream_.End()) {
        return WithoutVerdict(end->ok() ? absl::UnavailableError("the job has ended") : *end);
      }
      if (!aborted_.ok() && patience_.Idle() > kGrace) return WithoutVerdict(aborted_);
      if (patience_.Idle() > patience_.timeout() + kGrace) {
        const absl::Status silence = Silence(session_.connection_, patience_.timeout());
        Abort(silence);
        return WithoutVerdict(silence);
      }
      Abort(patience_.CheckInterrupt());
      if (!Work()) session_.doorbell_.Wait(kPollInterval);
    }
  }

 private:
  std::optional<v1::Verdict> ReadNews() {
    while (std::optional<v1::AttendResponse> response = session_.stream_.Receive()) {
      if (response->call() != session_.call_) continue;
      if (response->has_verdict()) return std::move(*response->mutable_verdict());
      if (!aborted_.ok()) continue;
      patience_.NoteProgress();
      if (response->has_assignment()) {
        sender_ = std::make_unique<Sender>(session_.writer_, session_.doorbell_, fragments_,
                                           std::move(*response->mutable_assignment()));
      }
    }
    return std::nullopt;
  }

  // False if there was nothing to do.
  bool Work() {
    if (sender_ == nullptr) return false;
    const absl::StatusOr<Sender::Step> step = sender_->Advance();
    if (!step.ok()) {
      Abort(step.status());
    } else if (*step == Sender::Step::kWorked) {
      session_.NoteProgress();
      return true;
    } else if (*step == Sender::Step::kDone) {
      v1::AttendRequest request;
      *request.mutable_report() = sender_->report();
      session_.Send(std::move(request));
      reported_ = true;
      sender_.reset();
    }
    return false;
  }

  void Abort(const absl::Status& cause) {
    if (cause.ok() || !aborted_.ok()) return;
    aborted_ = cause;
    sender_.reset();
    patience_.NoteProgress();
    v1::AttendRequest request;
    *request.mutable_abort() = ToProto(cause);
    session_.Send(std::move(request));
  }

  // Nothing is committed without this rank's report, so until then a failure is certain.
  absl::Status WithoutVerdict(const absl::Status& cause) const {
    if (!reported_) return cause;
    return OutcomeUnknownError(absl::StrCat(
        "checkpoint ", Quote(name_),
        " may or may not have been committed; list the run to see: ", cause.message()));
  }

  Session& session_;
  const std::span<const Fragment> fragments_;
  Patience patience_;
  std::string name_;
  std::unique_ptr<Sender> sender_;
  absl::Status aborted_;
  bool reported_ = false;
};

Session::Session(const Connection& connection, int rank, bool wait_for_server)
    : connection_(connection),
      writer_{connection.Separate(), rank},
      stream_(connection.peer(), doorbell_, [&](grpc::ClientContext* context, auto* reactor) {
        connection.Authorize(*context);
        context->set_wait_for_ready(wait_for_server);
        v1::CoordinatorService::Stub(connection.channel()).async()->Attend(context, reactor);
      }) {}

absl::StatusOr<std::unique_ptr<Session>> Session::Join(const Connection& connection, v1::Join join,
                                                       bool wait_for_server) {
  std::unique_ptr<Session> session(new Session(connection, join.rank(), wait_for_server));
  v1::AttendRequest request;
  *request.mutable_join() = std::move(join);
  session->Send(std::move(request));
  const WaitOptions wait;
  Patience patience(wait, connection.options().timeout);
  while (!session->stream_.Receive()) {
    if (const std::optional<absl::Status> end = session->stream_.End()) {
      return end->ok() ? absl::UnavailableError(absl::StrCat(connection.peer(), " hung up")) : *end;
    }
    if (patience.Idle() > patience.timeout()) return Silence(connection, patience.timeout());
    session->doorbell_.Wait(kPollInterval);
  }
  return session;
}

void Session::Send(v1::AttendRequest request) {
  request.set_call(call_);
  stream_.Send(std::move(request));
}

absl::StatusOr<v1::Verdict> Session::Call(v1::Arrive arrive, const WaitOptions& wait) {
  return Exchange(*this, {}, wait).Run(std::move(arrive));
}

absl::StatusOr<v1::Verdict> Session::Save(v1::Save save, const Declaration& declaration,
                                          const WaitOptions& wait) {
  save.set_same_layout(uploaded_layout_ == declaration.layout);
  std::string_view layout = declaration.layout;
  std::string_view values = declaration.values;
  if (save.same_layout()) {
    layout = {};
  } else {
    uploaded_layout_ = declaration.layout;
  }
  while (!layout.empty() || !values.empty()) {
    v1::AttendRequest request;
    v1::Upload& upload = *request.mutable_upload();
    upload.set_layout(layout.substr(0, kUploadChunk));
    upload.set_values(values.substr(0, kUploadChunk));
    layout.remove_prefix(upload.layout().size());
    values.remove_prefix(upload.values().size());
    Send(std::move(request));
  }
  v1::Arrive arrive;
  *arrive.mutable_save() = std::move(save);
  return Exchange(*this, declaration.fragments, wait).Run(std::move(arrive));
}

void Session::Abandon(const absl::Status& cause) {
  ++call_;
  v1::AttendRequest request;
  *request.mutable_arrive()->mutable_failure() = ToProto(cause);
  Send(std::move(request));
}

void Session::NoteProgress() {
  const absl::Time now = absl::Now();
  if (absl::AbsDuration(now - last_progress_note_) < kProgressInterval) return;
  last_progress_note_ = now;
  v1::AttendRequest request;
  request.mutable_progress();
  Send(std::move(request));
}

void Session::Leave() {
  v1::AttendRequest request;
  request.mutable_leave();
  Send(std::move(request));
  const WaitOptions wait;
  for (Patience patience(wait, kGrace); !stream_.End() && patience.Idle() < kGrace;) {
    if (!stream_.Receive()) doorbell_.Wait(kPollInterval);
  }
}

}  // namespace tiepoint
