#include "client/session/session.h"

#include <memory>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "client/session/collective_call.h"
#include "client/session/stall_timer.h"
#include "rpc/status.h"

namespace tiepoint {
namespace {

// Well within the time after which the coordinator takes a rank for dead.
constexpr absl::Duration kIdleReadInterval = absl::Milliseconds(200);

}  // namespace

Session::Session(const Connection& connection, v1::Join join, const ConnectOptions& options,
                 Peer peer)
    : rank_(join.rank()),
      transport_(options.transport),
      timeout_(options.timeout),
      warn_(OncePerTopic(options.on_warning)),
      stream_(connection, std::move(join), peer, warn_, options.on_event, *trainer_),
      links_{.writers = {connection, rank_, options.transport}} {}

absl::StatusOr<std::unique_ptr<Session>> Session::Join(const Connection& connection, v1::Join join,
                                                       const ConnectOptions& options, Peer peer) {
  std::unique_ptr<Session> session(new Session(connection, std::move(join), options, peer));
  TP_RETURN_IF_ERROR(session->AwaitJoined());
  session->idle_reader_ = std::thread(&Session::ReadWhileIdle, session.get());
  return session;
}

absl::Status Session::AwaitJoined() {
  const absl::MutexLock lock(mutex_);
  const WaitOptions wait;
  StallTimer timer(wait, timeout_);
  for (stream_.Receive(); stream_.epoch() == 0; stream_.Receive()) {
    if (stream_.ended()) return stream_.lost();
    if (timer.Idle() > timeout_) {
      return absl::DeadlineExceededError(absl::StrCat(
          "no answer from ", stream_.connection().peer(), " for ", absl::FormatDuration(timeout_)));
    }
    stream_.Wait(kPollInterval);
  }
  start_writer_ = stream_.joined().start_writer();
  return absl::OkStatus();
}

JobPlace Session::Place() {
  const absl::MutexLock lock(mutex_);
  JobPlace place{.connection = stream_.connection(),
                 .world_size = stream_.join().world_size(),
                 .comes_back = stream_.peer() == Peer::kDaemon,
                 .timeout = timeout_};
  place.hello.set_run(stream_.join().run());
  place.hello.set_job_id(stream_.join().job_id());
  place.hello.set_job(stream_.joined().job());
  place.hello.set_rank(rank_);
  return place;
}

void Session::BeforeReport(std::function<void(const std::string&, const std::string&)> function) {
  const absl::MutexLock lock(mutex_);
  links_.before_report = std::move(function);
}

void Session::ReadWhileIdle() {
  while (!stopping_.WaitForNotificationWithTimeout(kIdleReadInterval)) {
    if (!mutex_.try_lock()) continue;
    while (stream_.Receive()) {
    }
    mutex_.unlock();
  }
}

void Session::StopReadingWhileIdle() {
  if (!idle_reader_.joinable()) return;
  stopping_.Notify();
  idle_reader_.join();
}

absl::StatusOr<v1::Verdict> Session::Run(v1::Arrive arrive, const Declaration* declaration,
                                         const WaitOptions& wait) {
  const absl::MutexLock lock(mutex_);
  stream_.BeginCall();
  absl::StatusOr<v1::Verdict> verdict =
      CollectiveCall(stream_, links_, std::move(arrive), declaration, wait, timeout_).Run();
  stream_.EndCall();
  return verdict;
}

absl::StatusOr<v1::Verdict> Session::Call(v1::Arrive arrive, const WaitOptions& wait) {
  return Run(std::move(arrive), nullptr, wait);
}

absl::StatusOr<v1::Verdict> Session::Call(v1::Arrive arrive, const Declaration& declaration,
                                          const WaitOptions& wait) {
  return Run(std::move(arrive), &declaration, wait);
}

void Session::Abandon(const absl::Status& cause) {
  const absl::MutexLock lock(mutex_);
  stream_.BeginCall();
  v1::AttendRequest request;
  *request.mutable_arrive()->mutable_failure() = ToProto(cause);
  stream_.Send(std::move(request));
  stream_.EndCall();
}

void Session::NoteProgress() {
  const absl::MutexLock lock(mutex_);
  stream_.SendProgress();
}

absl::Status Session::Persist(const WaitOptions& wait, absl::FunctionRef<absl::Status()> read) {
  for (StallTimer timer(wait, timeout_);;) {
    const absl::Status status = read();
    if (!IsConnectionLost(status) || timer.Idle() > timer.timeout()) return status;
    if (const absl::MutexLock lock(mutex_); stream_.IsHopeless()) return status;
    TP_RETURN_IF_ERROR(timer.CheckInterrupt());
    absl::SleepFor(kPollInterval);
  }
}

absl::Status Session::AwaitEarlierRescue(const WaitOptions& wait) {
  // The coordinator fences the rescue at the timeout, which ends this wait.
  for (StallTimer timer(wait, timeout_);
       trainer_->AwaitsRescue() && timer.Idle() < timer.timeout() + kGrace;) {
    TP_RETURN_IF_ERROR(timer.CheckInterrupt());
    trainer_->NoteStep();
    absl::SleepFor(absl::Milliseconds(10));
    if (!mutex_.try_lock()) continue;
    while (stream_.Receive()) {
    }
    const bool is_hopeless = stream_.IsHopeless();
    mutex_.unlock();
    if (is_hopeless) break;
  }
  return absl::OkStatus();
}

void Session::Leave() {
  StopReadingWhileIdle();
  const absl::MutexLock lock(mutex_);
  const WaitOptions wait;
  uint64_t told = 0;
  for (StallTimer timer(wait, kGrace); timer.Idle() < kGrace; stream_.Wait(kPollInterval)) {
    while (stream_.Receive()) {
    }
    if (stream_.ended() || stream_.RefusedFor(absl::ZeroDuration())) return;
    if (!stream_.connected() || std::exchange(told, stream_.epoch()) == stream_.epoch()) continue;
    v1::AttendRequest request;
    request.mutable_leave();
    stream_.Send(std::move(request));
  }
}

}  // namespace tiepoint
