#include "client/session/coordinator_stream.h"

#include <chrono>
#include <memory>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "rpc/pace.h"
#include "rpc/protocol.h"
#include "rpc/status.h"
#include "tiepoint/v1/coordinator.grpc.pb.h"

namespace tiepoint {

CoordinatorStream::CoordinatorStream(Connection connection, v1::Join join, Peer peer,
                                     WarningSink warn, EventSink log, TrainerState& trainer)
    : connection_(std::move(connection)),
      join_(std::move(join)),
      peer_(peer),
      warn_(std::move(warn)),
      log_(std::move(log)),
      trainer_(trainer),
      lost_(absl::UnavailableError(absl::StrCat("no answer from ", connection_.peer()))) {
  join_.set_protocol(kProtocol);
  resume_.mutable_holding()->set_trains(join_.trains());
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
  verdict.clear_host_message();
  verdict.set_number(call_ + resume_.skipped());
  *resume_.mutable_success() = std::move(verdict);
}

void CoordinatorStream::Send(v1::AttendRequest request) {
  request.set_call(call_);
  stream_->Send(std::move(request));
}

void CoordinatorStream::SendProgress() {
  const Clock::time_point now = Clock::now();
  trainer_.NoteStep();
  if (absl::FromChrono(now - progress_sent_at_) < progress_interval_) return;
  progress_sent_at_ = now;
  v1::AttendRequest request;
  request.mutable_progress();
  Send(std::move(request));
}

void CoordinatorStream::PaceProgressFor(absl::Duration timeout) {
  progress_interval_ = IntervalAmong(join_.world_size(), absl::Milliseconds(200), timeout);
  progress_sent_at_ = Clock::now();
}

void CoordinatorStream::SendPulse() {
  const Clock::time_point now = Clock::now();
  if (join_.rank() != 0 || !resume_.holding().trains() || !connected() ||
      now - pulse_sent_at_ < std::chrono::milliseconds(400))
    return;
  pulse_sent_at_ = now;
  v1::AttendRequest request;
  request.mutable_pulse()->set_idle_ms(
      absl::ToInt64Milliseconds(absl::FromChrono(now - trainer_.last_step.load())));
  Send(std::move(request));
}

void CoordinatorStream::TakeJoined(const v1::Joined& joined) {
  const absl::Status fits = CheckProtocol(joined.protocol(), connection_.peer(), "this rank");
  if (log_ && epoch_ > 0 && fits.ok())
    log_(absl::StrCat("connected again after: ", lost_.message()));
  lost_ = fits;
  ended_ = !fits.ok();
  if (ended_) return;
  joined_ = joined;
  resume_.set_job(joined_.job());
  ++epoch_;
}

std::optional<v1::AttendResponse> CoordinatorStream::Receive() {
  SendPulse();
  while (std::optional<v1::AttendResponse> response = stream_->Receive()) {
    if (response->has_joined()) {
      TakeJoined(response->joined());
      continue;
    }
    if (response->has_verdict() || response->progress().bytes_done() > 0) trainer_.NoteStep();
    if (response->verdict().has_holding()) {
      *resume_.mutable_holding() = response->verdict().holding();
      trainer_.term = resume_.holding().term();
    }
    if (response->has_warning()) {
      warn_(response->warning(), response->warning());
      continue;
    }
    if (response->has_earlier_rescue()) {
      trainer_.earlier_rescue = response->earlier_rescue();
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
