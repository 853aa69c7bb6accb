#include "client/preemption/keeper_link.h"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "client/session/stall_timer.h"
#include "store/open_storage.h"

namespace tiepoint {
namespace {

// What the ranks agree on: a byte that says whether a keeper has failed, two for a length, and rank
// 0's invitation.
constexpr size_t kFlagsSize = 2048;
constexpr size_t kLead = 3;

v1::KeeperMessage HelloOf(const std::string& job, std::string_view target,
                          const JobOptions& options) {
  v1::KeeperMessage message;
  v1::KeeperMessage::Hello& hello = *message.mutable_hello();
  hello.set_version(SnapshotMemory::kVersion);
  hello.set_job(job);
  std::error_code ignored;
  hello.set_target(absl::StrContains(target, "://")
                       ? std::string(target)
                       : std::filesystem::absolute(ExpandHome(target), ignored).native());
  hello.set_rank(options.rank);
  hello.set_world_size(options.world_size);
  hello.set_coordinator(options.coordinator);
  hello.set_single_host(options.single_host);
  hello.set_advertised_host(options.advertised_host);
  hello.set_token(ChooseToken(options.connect.token).value_or(""));
  hello.set_timeout_ms(
      absl::ToInt64Milliseconds(std::min(options.connect.timeout, absl::Hours(24))) + 1);
  hello.set_memory(options.memory);
  return message;
}

absl::StatusOr<std::string> Agree(Session& session, std::string flags) {
  v1::Arrive arrive;
  arrive.mutable_agree()->set_topic("start the keepers");
  arrive.mutable_agree()->set_flags(std::move(flags));
  TP_ASSIGN_OR_RETURN(v1::Verdict verdict, session.Call(std::move(arrive), {}));
  return std::move(*verdict.mutable_flags());
}

}  // namespace

absl::StatusOr<KeeperLink> KeeperLink::Open(
    Session& session, std::string_view target, const JobOptions& options,
    const absl::StatusOr<std::unique_ptr<SnapshotMemory>>& memory) {
  TP_RETURN_IF_ERROR(session.Require(v1::CAPABILITY_PREEMPTION, "a rescue"));
  const std::string job = session.Place().hello.job();
  absl::StatusOr<KeeperSocket> socket =
      memory.ok() ? KeeperSocket::Reach(job, options.keeper_program) : memory.status();
  if (!socket.ok()) {
    session.Abandon(socket.status());
    return socket.status();
  }
  KeeperLink link(options.connect);
  const KeeperSocket& keeper = link.socket_.emplace(*std::move(socket));
  // The other ranks must not give up on this one meanwhile.
  const absl::Duration limit = std::min(options.connect.timeout / 2, absl::Minutes(1));

  keeper.Send(HelloOf(job, target, options), (*memory)->descriptors()).IgnoreError();
  absl::StatusOr<v1::KeeperMessage> message = link.Await({}, limit);
  absl::Status status = message.ok() ? FromProto(message->outcome()) : message.status();
  const std::string invitation = status.ok() && options.rank == 0 ? message->invitation() : "";
  if (invitation.size() > kFlagsSize - kLead)
    status = absl::InternalError("its address is too long");
  std::string flags(kFlagsSize, '\0');
  if (status.ok()) {
    flags[1] = static_cast<char>(invitation.size() >> 8);
    flags[2] = static_cast<char>(invitation.size());
    invitation.copy(&flags[kLead], invitation.size());
  } else {
    flags[0] = 1;
  }
  TP_ASSIGN_OR_RETURN(flags, Agree(session, std::move(flags)));
  if (flags[0] != 0) status.Update(absl::AbortedError("that of another rank has failed"));
  if (status.ok()) {
    message->set_invitation(
        flags.substr(kLead, (static_cast<size_t>(static_cast<uint8_t>(flags[1])) << 8) |
                                static_cast<uint8_t>(flags[2])));
    keeper.Send(*message).IgnoreError();
    status = link.AwaitOutcome({}, limit);
  }
  if (!status.ok()) link.GiveUp(status);
  return link;
}

absl::StatusOr<v1::KeeperMessage> KeeperLink::Await(const WaitOptions& wait,
                                                    absl::Duration limit) const {
  if (!socket_) return absl::UnavailableError("the job has no keeper");
  for (StallTimer timer(wait, limit); timer.Idle() < limit;) {
    TP_ASSIGN_OR_RETURN(std::optional<v1::KeeperMessage> message, socket_->Receive(kPollInterval));
    if (message) return *std::move(message);
    TP_RETURN_IF_ERROR(timer.CheckInterrupt());
  }
  return absl::DeadlineExceededError(absl::StrCat("no answer for ", absl::FormatDuration(limit)));
}

absl::Status KeeperLink::AwaitOutcome(const WaitOptions& wait, absl::Duration limit) {
  TP_ASSIGN_OR_RETURN(const v1::KeeperMessage message, Await(wait, limit));
  return FromProto(message.outcome());
}

void KeeperLink::GiveUp(const absl::Status& cause) {
  socket_.reset();
  warn_("keeper",
        absl::StrCat("the keeper has failed, so no snapshot of this job will be rescued: ",
                     cause.message()));
}

void KeeperLink::Check() {
  if (!socket_) return;
  const auto message = socket_->Receive(absl::ZeroDuration());
  if (!message.ok()) return GiveUp(message.status());
  if (!message->has_value()) return;
  // A success is the rescue of a job of which another rank has died, as the caller soon finds.
  const absl::Status outcome = FromProto((*message)->outcome());
  outcome.ok() ? socket_.reset() : GiveUp(outcome);
}

void KeeperLink::End(bool commit) {
  v1::KeeperMessage message;
  message.mutable_end()->set_commit(commit);
  if (socket_) socket_->Send(message).IgnoreError();
}

}  // namespace tiepoint
