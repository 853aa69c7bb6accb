#include "keeper/stand_in.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "client/embedded/bootstrap.h"
#include "client/preemption/snapshot_memory.h"
#include "client/session/reduce_stream.h"
#include "client/session/session.h"
#include "client/session/stall_timer.h"

namespace tiepoint {
namespace {

using Clock = std::chrono::steady_clock;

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
    TP_ASSIGN_OR_RETURN(sequence_at_start_, Call(v1::Rescue::STAGE_OPEN));
    return absl::OkStatus();
  }

  // Returns once the job has ended, and has been rescued if it needs that.
  absl::Status Serve() {
    TP_ASSIGN_OR_RETURN(const bool is_wanted, AwaitEnd());
    if (!is_wanted) return Call(v1::Rescue::STAGE_CLOSE).status();
    const std::array<uint64_t, SnapshotMemory::kBuffers> numbers = memory_->TakeBuffers();
    v1::Rescue rescue;
    for (const uint64_t number : numbers) {
      if (number > 0) rescue.add_snapshots(number);
    }
    v1::SavesSoFar& saves = *rescue.mutable_saves() = memory_->Saves();
    saves.set_sequence(std::max(saves.sequence(), static_cast<int64_t>(sequence_at_start_)));
    TP_ASSIGN_OR_RETURN(const uint64_t chosen, Call(v1::Rescue::STAGE_CHOOSE, std::move(rescue)));
    if (chosen == 0) return absl::OkStatus();
    const absl::StatusOr<PreparedSave> save = memory_->Read(numbers[0] == chosen ? 0 : 1);
    if (!save.ok()) session_->Abandon(save.status());
    TP_RETURN_IF_ERROR(save.status());
    TP_ASSIGN_OR_RETURN(const Info info, save->Run(*session_, {}));
    LOG_IF(INFO, session_->rank() == 0) << "rescued " << Quote(info.path);
    return absl::OkStatus();
  }

 private:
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

  absl::StatusOr<uint64_t> Call(v1::Rescue::Stage stage, v1::Rescue rescue = {}) {
    v1::Arrive arrive;
    rescue.set_stage(stage);
    *arrive.mutable_rescue() = std::move(rescue);
    TP_ASSIGN_OR_RETURN(
        const v1::Verdict verdict,
        session_->Call(std::move(arrive), {.timeout = std::min(timeout_, kLongestSilence)}));
    return verdict.chosen();
  }

  // Whether the rank wants a rescue, once it has ended.
  std::optional<bool> LookAtRank() const {
    // In this order, since a rank that closes says so first.
    const bool lives = memory_->RankLives();
    const auto message = rank_.Receive(lives ? kLookInterval : absl::ZeroDuration());
    if (message.ok() && message->has_value()) return (*message)->end().commit();
    if (!memory_->RankLives() && !lives) return true;
    // A rank that has only hung up has given its keeper up, and goes on.
    if (!message.ok()) absl::SleepFor(kLookInterval);
    return std::nullopt;
  }

  // Whether any rank has died or wants a rescue. Otherwise all have closed.
  absl::StatusOr<bool> AwaitEnd() {
    ReduceStream ends(session_->Place(), v1::ReduceRequest::TOPIC_END);
    v1::Contribution own;
    own.set_round(1);
    for (std::optional<bool> wants; !wants && ends.asked() == 0 && !ends.ResultOf(1);) {
      wants = LookAtRank();
      own.set_flag(wants.value_or(false));
    }
    own.set_urgent(own.flag());
    ends.Contribute(own);
    Clock::time_point since = Clock::now();
    for (const Clock::time_point start = since; !ends.ResultOf(1);) {
      ends.Await(1, {.timeout = kLookInterval}).IgnoreError();
      if (!own.urgent() && ends.asked() == 0) since = Clock::now();
      if (absl::FromChrono(Clock::now() - since) > kLongestSilence ||
          absl::FromChrono(Clock::now() - start) > timeout_) {
        return absl::DeadlineExceededError("the keeper of another rank has not answered");
      }
    }
    TP_ASSIGN_OR_RETURN(const v1::Reduced reduced,
                        ends.ResultOf(1).value_or(absl::InternalError("")));
    return reduced.any_flag();
  }

  const KeeperSocket& rank_;
  const std::unique_ptr<SnapshotMemory> memory_;
  absl::Duration timeout_;
  Bootstrap bootstrap_;
  std::unique_ptr<Session> session_;
  uint64_t sequence_at_start_ = 0;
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
  if (hello.version() != SnapshotMemory::kVersion)
    return Tell(rank, absl::UnimplementedError("it is of another release than the job's library"));
  absl::StatusOr<std::unique_ptr<SnapshotMemory>> memory =
      SnapshotMemory::Adopt(std::move(descriptors));
  if (!memory.ok()) return Tell(rank, memory.status());
  RankStandIn stand_in(rank, *std::move(memory));
  TP_RETURN_IF_ERROR(Tell(rank, stand_in.Join(hello)));
  return Tell(rank, stand_in.Serve());
}

}  // namespace tiepoint
