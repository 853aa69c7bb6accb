#include "keeper/stand_in.h"

#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "client/session/reduce_stream.h"
#include "keeper/stand_in_session.h"
#include "rpc/protocol.h"

namespace tiepoint {
namespace {

constexpr absl::Duration kLookInterval = absl::Milliseconds(20);

// The name by which the other keepers are to reach this one. It is open to the network only if the
// job's coordinator is, and never if that uses TLS, which keepers lack.
std::string OwnHost(const Bootstrap& bootstrap, const JobOptions& options) {
  const bool has_daemon = bootstrap.peer == Session::Peer::kDaemon;
  const Address coordinator =
      has_daemon ? bootstrap.connection.address()
                 : Address::Parse(bootstrap.invitation.address()).value_or(Address{"127.0.0.1"});
  if (coordinator.IsLoopback() || coordinator.tls || (has_daemon && options.single_host) ||
      options.world_size == 1) {
    return "127.0.0.1";
  }
  return has_daemon || options.rank != 0 ? OwnHostTowards(coordinator) : coordinator.host;
}

class RankStandIn {
 public:
  RankStandIn(const KeeperSocket& socket, int rank, std::shared_ptr<SnapshotMemory> memory)
      : socket_(socket), rank_(rank), memory_(std::move(memory)) {}

  RankStandIn(const RankStandIn&) = delete;
  RankStandIn& operator=(const RankStandIn&) = delete;

  ~RankStandIn() {
    if (host_ != nullptr) host_->holdings().HangUp(rank_);
  }

  absl::Status Join(const v1::KeeperMessage::Hello& hello, JobHosts& hosts) {
    TP_ASSIGN_OR_RETURN(JobOptions options, OptionsOf(hello));
    options.broadcast = [&](const std::string& own) { return ExchangeInvitations(own); };
    TP_ASSIGN_OR_RETURN(Bootstrap bootstrap, Bootstrap::Connect(hello.target(), options));
    const std::string own_host = OwnHost(bootstrap, options);
    TP_ASSIGN_OR_RETURN(session_, StandInSession::Join(std::move(bootstrap), options, hello.job()));
    TP_ASSIGN_OR_RETURN(host_, hosts.Of(hello, own_host));
    host_->holdings().Add(rank_, memory_, socket_);

    v1::Rescue open;
    *open.mutable_keeper() = host_->keeper();
    TP_ASSIGN_OR_RETURN(const v1::Verdict opened, session_->Call(v1::Rescue::STAGE_OPEN, open));
    const v1::Arrive reach = AgreeOn("reach each other", !host_->Meet(opened).ok());
    TP_ASSIGN_OR_RETURN(const v1::Verdict cut_off,
                        session_->session().Call(reach, {.timeout = session_->limit()}));
    v1::KeeperMessage message;
    *message.mutable_protection() = host_->BeginProtecting(cut_off.flags()[0] == 0);
    return socket_.Send(message);
  }

  // Returns once the job has ended, and has been rescued if it needs that.
  absl::Status Serve() {
    RegroupService& regroup = host_->regroup();
    ReduceStream ends(session_->session().Place(), v1::ReduceRequest::TOPIC_END);
    while (ends.asked() == 0 && !regroup.has_job_ended() && !HasRankEnded()) {
      // The loss of the stand-ins' coordinator need not be the job's end.
      if (const auto lost = ends.ResultOf(1); lost && !lost->ok() && !regroup.is_watching())
        return lost->status();
    }
    regroup.NoteJobEnded();
    // Send a sign of life every second. A closing rank waits for as long as it hears one.
    absl::Notification done;
    const std::jthread teller([&] {
      v1::KeeperMessage working;
      working.mutable_working();
      while (!done.WaitForNotificationWithTimeout(absl::Seconds(1)))
        socket_.Send(working).IgnoreError();
    });
    const absl::Cleanup stop_telling = [&] { done.Notify(); };
    if (const absl::Status agreed = AgreeOnEnd(ends); agreed.ok()) {
      TakePartInRound(host_->site(), *session_, v1::Round(), std::nullopt);
    } else {
      regroup.NoteOutcome(0, agreed, /*is_final=*/false);
    }
    return regroup.AwaitOutcome();
  }

 private:
  absl::StatusOr<std::string> ExchangeInvitations(const std::string& own) const {
    v1::KeeperMessage message;
    if (v1::Invitation invitation; invitation.ParseFromString(own))
      TP_RETURN_IF_ERROR(FromProto(invitation.failure()));
    message.set_invitation(own);
    TP_RETURN_IF_ERROR(socket_.Send(message));
    while (memory_->RankLives()) {
      TP_ASSIGN_OR_RETURN(const auto answer, socket_.Receive(kLookInterval));
      if (answer) return answer->invitation();
    }
    return absl::AbortedError("the rank has died");
  }

  bool HasRankEnded() const {
    const auto received = socket_.Receive(kLookInterval);
    const std::optional<v1::KeeperMessage> message = received.value_or(std::nullopt);
    if (message && message->has_whole()) host_->NoteWhole(message->whole());
    if ((message && message->has_end()) || !memory_->RankLives()) return true;
    // A rank that has hung up but lives has given its keeper up, and trains on.
    if (!received.ok()) absl::SleepFor(kLookInterval);
    return false;
  }

  // Once one rank has ended, no later snapshot can be whole on all. So no stand-in waits for its
  // own rank to end.
  absl::Status AgreeOnEnd(ReduceStream& ends) const {
    v1::Contribution own;
    own.set_round(1);
    own.set_urgent(true);
    ends.Contribute(own);
    if (!ends.Await(1, {session_->limit(), [&] { return host_->regroup().IsOver(0); }}).ok())
      return absl::DeadlineExceededError("the keeper of another rank has not answered");
    return ends.ResultOf(1).value_or(absl::InternalError("")).status();
  }

  const KeeperSocket& socket_;
  const int rank_;
  const std::shared_ptr<SnapshotMemory> memory_;
  std::unique_ptr<StandInSession> session_;
  // Last, so that the memory is free before the session takes its leave.
  std::shared_ptr<JobHost> host_;
};

absl::Status Tell(const KeeperSocket& rank, absl::Status outcome) {
  v1::KeeperMessage message;
  *message.mutable_outcome() = ToProto(outcome);
  rank.Send(message).IgnoreError();
  return outcome;
}

}  // namespace

absl::Status StandIn(const KeeperSocket& rank, JobHosts& hosts) {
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
  RankStandIn stand_in(rank, hello.rank(), *std::move(memory));
  TP_RETURN_IF_ERROR(Tell(rank, stand_in.Join(hello, hosts)));
  return Tell(rank, stand_in.Serve());
}

}  // namespace tiepoint
