#include "client/session/coordinator_stream.h"

#include <chrono>
#include <memory>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "rpc/capabilities.h"
#include "rpc/status.h"
#include "tiepoint/v1/coordinator.grpc.pb.h"

namespace tiepoint {

CoordinatorStream::CoordinatorStream(Connection connection, v1::Join join, Peer peer,
                                     WarningSink warn, EventSink log)
    : connection_(std::move(connection)),
      join_(std::move(join)),
      peer_(peer),
      warn_(std::move(warn)),
      log_(std::move(log)),
      lost_(absl::UnavailableError(absl::StrCat("no answer from ", connection_.peer()))) {
  AddOwnCapabilities(join_);
  Open(/*wait_for_server=*/peer == Peer::kStartingRankZero);
}

void CoordinatorStream::Open(bool wait_for_server) {
  opened_at_ = Clock::now();
  stream_ = std::make_unique<ClientStream<v1::AttendRequest, v1::AttendResponse>>(
      connection_.peer(), wake_, [&](grpc::ClientContext* context, auto* reactor) {
        connection_.Authorize(*context);
        context->set_wait_for_ready(wait_for_server);
        v1::CoordinatorService::Stub(connection_.channel()).async()->Attend(context, reactor);
      });
  v1::AttendRequest request;
  *request.mutable_join() = join_;
  if (epoch_ > 0) *request.mutable_join()->mutable_resume() = resume_;
  Send(std::move(request));
}

void CoordinatorStream::EndCall() { resume_.set_finished(call_); }

void CoordinatorStream::NoteSuccess(v1::Verdict verdict) {
  verdict.set_number(call_ + resume_.skipped());
  *resume_.mutable_success() = std::move(verdict);
}

void CoordinatorStream::Send(v1::AttendRequest request) {
  request.set_call(call_);
  stream_->Send(std::move(request));
}

void CoordinatorStream::SendProgress() {
  const Clock::time_point now = Clock::now();
  if (now - progress_sent_at_ < std::chrono::milliseconds(200)) return;
  progress_sent_at_ = now;
  v1::AttendRequest request;
  request.mutable_progress();
  Send(std::move(request));
}

std::optional<v1::AttendResponse> CoordinatorStream::Receive() {
  while (std::optional<v1::AttendResponse> response = stream_->Receive()) {
    if (response->has_joined()) {
      joined_ = response->joined();
      resume_.set_job(joined_.job());
      if (log_ && epoch_ > 0) log_(absl::StrCat("connected again after: ", lost_.message()));
      lost_ = absl::OkStatus();
      ++epoch_;
      continue;
    }
    if (response->has_warning()) {
      warn_(response->warning(), response->warning());
      continue;
    }
    if (response->has_event()) {
      if (log_) log_(response->event());
      continue;
    }
    if (response->has_verdict())
      resume_.set_skipped(response->verdict().number() - response->call());
    if (response->has_assignment())
      resume_.set_skipped(response->assignment().number() - response->call());
    if (response->call() == call_) return response;
  }
  const std::optional<absl::Status> end = stream_->End();
  if (!end || ended_) return std::nullopt;
  if (connected()) lost_at_ = Clock::now();
  lost_ = end->ok() ? absl::UnavailableError("the job has ended") : *end;
  // A daemon that cannot be reached at the start is more likely a wrong address than a restart.
  ended_ = !IsConnectionLost(*end) || epoch_ == 0;
  if (!ended_ && Clock::now() - opened_at_ > std::chrono::milliseconds(100))
    Open(/*wait_for_server=*/false);
  return std::nullopt;
}

bool CoordinatorStream::RefusedFor(absl::Duration duration) const {
  return !connected() && absl::FromChrono(Clock::now() - lost_at_) > duration &&
         connection_.channel()->GetState(/*try_to_connect=*/false) ==
             GRPC_CHANNEL_TRANSIENT_FAILURE;
}

bool CoordinatorStream::IsHopeless() const {
  return ended_ || (peer_ != Peer::kDaemon && RefusedFor(absl::Seconds(1)));
}

}  // namespace tiepoint
