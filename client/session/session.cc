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
#include "rpc/capabilities.h"
#include "rpc/status.h"

namespace tiepoint {
namespace {

constexpr absl::Duration kProgressInterval = absl::Milliseconds(200);
// Well within the time after which the coordinator takes a rank for dead.
constexpr absl::Duration kKeepInterval = absl::Milliseconds(200);

}  // namespace

Session::Session(const Connection& connection, v1::Join join, const ConnectOptions& options,
                 Peer peer)
    : options_(options),
      peer_(peer),
      warn_(OncePerTopic(options.on_warning)),
      writers_{connection, join.rank(), options.transport},
      stream_(connection, std::move(join), peer == Peer::kStartingRankZero, warn_),
      keeper_([this] { Keep(); }) {}

Session::~Session() {
  {
    const absl::MutexLock lock(mutex_);
    closing_ = true;
  }
  keeper_.join();
}

absl::StatusOr<std::unique_ptr<Session>> Session::Join(const Connection& connection, v1::Join join,
                                                       const ConnectOptions& options, Peer peer) {
  std::unique_ptr<Session> session(new Session(connection, std::move(join), options, peer));
  CoordinatorStream& stream = session->stream_;
  const WaitOptions wait;
  StallTimer timer(wait, options.timeout);
  for (stream.Receive(); stream.epoch() == 0; stream.Receive()) {
    if (stream.ended()) return stream.lost();
    if (timer.Idle() > timer.timeout()) {
      return absl::DeadlineExceededError(absl::StrCat("no answer from ", connection.peer(), " for ",
                                                      absl::FormatDuration(timer.timeout())));
    }
    stream.Wait(kPollInterval);
  }
  session->start_writer_ = stream.joined().start_writer();
  session->SetBusy(false);
  return session;
}

bool Session::CoordinatorHas(v1::Capability capability) {
  const absl::MutexLock lock(mutex_);
  return HasCapability(stream_.joined(), capability);
}

void Session::SetBusy(bool busy) {
  const absl::MutexLock lock(mutex_);
  busy_ = busy;
}

void Session::Keep() {
  const absl::MutexLock lock(mutex_);
  while (!mutex_.AwaitWithTimeout(absl::Condition(&closing_), kKeepInterval)) {
    while (!busy_ && stream_.Receive()) {
    }
  }
}

bool Session::IsHopeless() const {
  return stream_.ended() || (peer_ != Peer::kDaemon && stream_.RefusedFor(absl::Seconds(1)));
}

absl::StatusOr<v1::Verdict> Session::Run(v1::Arrive arrive, const Declaration* declaration,
                                         const WaitOptions& wait) {
  SetBusy(true);
  stream_.BeginCall();
  absl::StatusOr<v1::Verdict> verdict =
      CollectiveCall(*this, std::move(arrive), declaration, wait).Run();
  stream_.EndCall();
  SetBusy(false);
  return verdict;
}

absl::StatusOr<v1::Verdict> Session::Call(v1::Arrive arrive, const WaitOptions& wait) {
  return Run(std::move(arrive), nullptr, wait);
}

absl::StatusOr<v1::Verdict> Session::Save(v1::Save save, const Declaration& declaration,
                                          const WaitOptions& wait) {
  if (save.overwrite() && rank() == 0 && !CoordinatorHas(v1::CAPABILITY_KEEPS_OTHERS_FILES)) {
    warn_("overwrite",
          absl::StrCat(writers_.coordinator.peer(),
                       " lacks the capability KEEPS_OTHERS_FILES, so an overwrite also "
                       "removes what others have put into the checkpoint; upgrade it"));
  }
  v1::Arrive arrive;
  *arrive.mutable_save() = std::move(save);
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
  SendProgress();
}

void Session::SendProgress() {
  const absl::Time now = absl::Now();
  if (absl::AbsDuration(now - last_progress_note_) < kProgressInterval) return;
  last_progress_note_ = now;
  v1::AttendRequest request;
  request.mutable_progress();
  stream_.Send(std::move(request));
}

absl::Status Session::Persist(const WaitOptions& wait, absl::FunctionRef<absl::Status()> read) {
  for (StallTimer timer(wait, options_.timeout);;) {
    const absl::Status status = read();
    if (!IsConnectionLost(status) || timer.Idle() > timer.timeout()) return status;
    if (const absl::MutexLock lock(mutex_); IsHopeless()) return status;
    TP_RETURN_IF_ERROR(timer.CheckInterrupt());
    absl::SleepFor(kPollInterval);
  }
}

void Session::Leave() {
  SetBusy(true);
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
