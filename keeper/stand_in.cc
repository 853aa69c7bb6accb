#include "keeper/stand_in.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "client/embedded/bootstrap.h"
#include "client/session/reduce_stream.h"
#include "client/session/session.h"
#include "client/session/stall_timer.h"
#include "rpc/protocol.h"
#include "snapshot/rescue_rule.h"
#include "snapshot/snapshot_memory.h"

namespace tiepoint {
namespace {

// All stand-ins hear of a death at once, so one that takes longer is lost.
constexpr absl::Duration kLongestSilence = absl::Minutes(1);
constexpr absl::Duration kLookInterval = absl::Milliseconds(20);

absl::StatusOr<JobOptions> OptionsOf(const v1::KeeperMessage::Hello& hello) {
  JobOptions options{
      .rank = hello.rank(),
      .world_size = hello.world_size(),
      .single_host = hello.single_host(),
      .advertised_host = hello.advertised_host(),
      .connect = {.timeout = absl::Milliseconds(hello.timeout_ms()), .token = hello.token()},
      .memory = hello.memory()};
  if (!hello.coordinator().empty()) {
    // Rank 0 itself has the port.
    TP_ASSIGN_OR_RETURN(const Address address, Address::Parse(hello.coordinator()));
    options.coordinator = Address{address.host, 0}.ToString();
  }
  return options;
}

class RankStandIn {
 public:
  RankStandIn(const KeeperSocket& rank, std::unique_ptr<SnapshotMemory> memory)
      : rank_(rank), memory_(std::move(memory)) {}

  RankStandIn(const RankStandIn&) = delete;
  RankStandIn& operator=(const RankStandIn&) = delete;

  ~RankStandIn() {
    memory_->Free();
    if (session_ != nullptr) session_->Leave();
    session_.reset();
    for (const absl::Time end = absl::Now() + kGrace;
         bootstrap_.server != nullptr && !bootstrap_.server->Deserted() && absl::Now() < end;) {
      absl::SleepFor(absl::Milliseconds(2));
    }
  }

  absl::Status Join(const v1::KeeperMessage::Hello& hello) {
    TP_ASSIGN_OR_RETURN(JobOptions options, OptionsOf(hello));
    timeout_ = options.connect.timeout;
    options.broadcast = [&](const std::string& own) { return ExchangeInvitations(own); };
    TP_ASSIGN_OR_RETURN(bootstrap_, Bootstrap::Connect(hello.target(), options));
    bootstrap_.join.set_stands_in_for(hello.job());
    TP_ASSIGN_OR_RETURN(session_, bootstrap_.Join(options));
    return Call(v1::Rescue::STAGE_OPEN).status();
  }

  // Returns once the job has ended, and has been rescued if it needs that.
  absl::Status Serve() {
    ReduceStream ends(session_->Place(), v1::ReduceRequest::TOPIC_END);
    while (ends.asked() == 0 && !ends.ResultOf(1) && !HasRankEnded()) {
    }
    // A rank that closes waits for as long as it hears this.
    absl::Notification done;
    const std::jthread teller([&] {
      v1::KeeperMessage working;
      working.mutable_working();
      while (!done.WaitForNotificationWithTimeout(absl::Seconds(1)))
        rank_.Send(working).IgnoreError();
    });
    const absl::Cleanup stop_telling = [&] { done.Notify(); };
    TP_RETURN_IF_ERROR(AgreeOnEnd(ends));

    const absl::Status outcome = Rescue();
    v1::Rescue close;
    *close.mutable_outcome() = ToProto(outcome);
    Call(v1::Rescue::STAGE_CLOSE, std::move(close)).IgnoreError();
    return outcome;
  }

 private:
  absl::Status Rescue() {
    const std::array<uint64_t, SnapshotMemory::kBuffers> numbers = memory_->TakeBuffers();
    v1::Rescue rescue;
    for (const uint64_t number : numbers) {
      if (number > 0) rescue.add_snapshots(number);
    }
    *rescue.mutable_saves() = memory_->Saves();
    TP_ASSIGN_OR_RETURN(const v1::Verdict verdict,
                        Call(v1::Rescue::STAGE_CHOOSE, std::move(rescue)));
    absl::Status outcome;
    for (const uint64_t chosen : verdict.chosen()) {
      const absl::StatusOr<PreparedSave> save = memory_->Read(numbers[0] == chosen ? 0 : 1);
      if (!save.ok()) session_->Abandon(save.status());
      const absl::StatusOr<Info> info = save.ok() ? save->Run(*session_, {}) : save.status();
      LOG_IF(INFO, info.ok() && session_->rank() == 0) << "rescued " << Quote(info->path);
      outcome.Update(info.status());
      if (!CouldNeverBeSaved(info.status())) break;
    }
    return outcome;
  }

  absl::StatusOr<std::string> ExchangeInvitations(const std::string& own) const {
    v1::KeeperMessage message;
    if (v1::Invitation invitation; invitation.ParseFromString(own))
      TP_RETURN_IF_ERROR(FromProto(invitation.failure()));
    message.set_invitation(own);
    TP_RETURN_IF_ERROR(rank_.Send(message));
    while (memory_->RankLives()) {
      TP_ASSIGN_OR_RETURN(const auto answer, rank_.Receive(kLookInterval));
      if (answer) return answer->invitation();
    }
    return absl::AbortedError("the rank has died");
  }

  absl::StatusOr<v1::Verdict> Call(v1::Rescue::Stage stage, v1::Rescue rescue = {}) {
    v1::Arrive arrive;
    rescue.set_stage(stage);
    *arrive.mutable_rescue() = std::move(rescue);
    return session_->Call(std::move(arrive), {.timeout = std::min(timeout_, kLongestSilence)});
  }

  bool HasRankEnded() const {
    const auto message = rank_.Receive(kLookInterval);
    if ((message.ok() && message->has_value()) || !memory_->RankLives()) return true;
    // A rank that has only hung up has given its keeper up, and goes on.
    if (!message.ok()) absl::SleepFor(kLookInterval);
    return false;
  }

  // Once one rank has ended, no later snapshot can be whole on all, so nobody waits for its own.
  absl::Status AgreeOnEnd(ReduceStream& ends) const {
    v1::Contribution own;
    own.set_round(1);
    own.set_urgent(true);
    ends.Contribute(own);
    if (!ends.Await(1, {.timeout = std::min(timeout_, kLongestSilence)}).ok())
      return absl::DeadlineExceededError("the keeper of another rank has not answered");
    return ends.ResultOf(1).value_or(absl::InternalError("")).status();
  }

  const KeeperSocket& rank_;
  const std::unique_ptr<SnapshotMemory> memory_;
  absl::Duration timeout_;
  Bootstrap bootstrap_;
  std::unique_ptr<Session> session_;
};

absl::Status Tell(const KeeperSocket& rank, absl::Status outcome) {
  v1::KeeperMessage message;
  *message.mutable_outcome() = ToProto(outcome);
  rank.Send(message).IgnoreError();
  return outcome;
}

}  // namespace

absl::Status StandIn(const KeeperSocket& rank) {
  std::vector<Descriptor> descriptors;
  const auto first = rank.Receive(kLongestSilence, &descriptors);
  // Somebody has only looked whether a keeper is there.
  if (!first.ok() || !first->has_value()) return absl::OkStatus();
  const v1::KeeperMessage::Hello& hello = (*first)->hello();
  if (absl::Status fits = CheckProtocol(hello.protocol(), "the rank", "its keeper"); !fits.ok())
    return Tell(rank, std::move(fits));
  absl::StatusOr<std::unique_ptr<SnapshotMemory>> memory =
      SnapshotMemory::Adopt(std::move(descriptors));
  if (!memory.ok()) return Tell(rank, memory.status());
  RankStandIn stand_in(rank, *std::move(memory));
  TP_RETURN_IF_ERROR(Tell(rank, stand_in.Join(hello)));
  return Tell(rank, stand_in.Serve());
}

}  // namespace tiepoint
