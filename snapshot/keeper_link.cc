#include "snapshot/keeper_link.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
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
#include "rpc/protocol.h"
#include "store/open_storage.h"
#include "wrapper/reports.h"

namespace tiepoint {
namespace {

v1::KeeperMessage HelloOf(const std::string& job, std::string_view target,
                          const JobOptions& options) {
  v1::KeeperMessage message;
  v1::KeeperMessage::Hello& hello = *message.mutable_hello();
  hello.set_protocol(kProtocol);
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
  hello.set_with_parity(options.with_parity);
  return message;
}

// Gives each rank whether any has failed, and rank 0's invitation.
absl::StatusOr<v1::Verdict> Agree(Session& session, bool with_parity, bool has_failed,
                                  const std::string& invitation) {
  v1::Arrive arrive;
  arrive.mutable_agree()->set_topic(with_parity ? "start the keepers with parity"
                                                : "start the keepers");
  arrive.mutable_agree()->set_flags(std::string(1, has_failed ? 1 : 0));
  arrive.mutable_agree()->set_message(invitation);
  return session.Call(std::move(arrive), {});
}

// Whether all of this process's neighbours, and so a keeper that it has started, end with the job.
bool KeeperEndsWithTheJob() {
  const auto has = [](const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr && *value != '\0';
  };
  if (has("TIEPOINT_KEEPER")) return false;
  // An interactive shell outlives its commands.
  const bool is_in_slurm_step = has("SLURMD_NODENAME") && !has("SLURM_PTY_PORT");
  return is_in_slurm_step || getpid() == 1 || (getppid() == 1 && has("TORCHELASTIC_RUN_ID"));
}

}  // namespace

absl::StatusOr<KeeperLink> KeeperLink::Open(
    Session& session, std::string_view target, const JobOptions& options,
    const absl::StatusOr<std::unique_ptr<SnapshotMemory>>& memory) {
  const std::string job = session.Place().hello.job();
  absl::StatusOr<KeeperSocket> socket =
      memory.ok() ? KeeperSocket::Reach(job, options.keeper_program) : memory.status();
  if (!socket.ok()) {
    session.Abandon(socket.status());
    return socket.status();
  }
  KeeperLink link(options.connect);
  link.socket_ = std::make_shared<KeeperSocket>(*std::move(socket));
  const KeeperSocket& keeper = *link.socket_;
  link.has_wrapper_ = ReportKeeper(keeper);
  if (!link.has_wrapper_ && options.rank == 0 && KeeperEndsWithTheJob()) {
    link.warn_("wrapper",
               "if this job is killed, its Slurm step or its container will end before the last "
               "snapshot is committed; start it as `tiepoint run COMMAND...`");
  }
  // The other ranks must not give up on this one meanwhile.
  const absl::Duration limit = std::min(options.connect.timeout / 2, absl::Minutes(1));

  keeper.Send(HelloOf(job, target, options), (*memory)->descriptors()).IgnoreError();
  absl::StatusOr<v1::KeeperMessage> message = link.Await({}, limit);
  absl::Status status = message.ok() ? FromProto(message->outcome()) : message.status();
  TP_ASSIGN_OR_RETURN(const v1::Verdict agreed, Agree(session, options.with_parity, !status.ok(),
                                                      status.ok() ? message->invitation() : ""));
  if (agreed.flags()[0] != 0) status.Update(absl::AbortedError("that of another rank has failed"));
  if (status.ok()) {
    message->set_invitation(agreed.message());
    keeper.Send(*message).IgnoreError();
    status = link.AwaitOutcome({}, limit);
  }
  if (!status.ok()) link.GiveUp(status);
  return link;
}

absl::StatusOr<v1::KeeperMessage> KeeperLink::Await(const WaitOptions& wait, absl::Duration limit) {
  StallTimer silence(wait, longest_silence_);
  StallTimer timer(wait, limit);
  while (timer.Idle() < limit && silence.Idle() < longest_silence_) {
    TP_ASSIGN_OR_RETURN(std::optional<v1::KeeperMessage> message, socket_->Receive(kPollInterval));
    if (message && message->has_protection()) protection_ = message->protection();
    if (message && !message->has_working() && !message->has_protection())
      return *std::move(message);
    if (message) silence.NoteProgress();
    TP_RETURN_IF_ERROR(timer.CheckInterrupt());
  }
  return absl::DeadlineExceededError(
      absl::StrCat("no answer for ", absl::FormatDuration(std::min(limit, longest_silence_))));
}

absl::Status KeeperLink::AwaitOutcome(const WaitOptions& wait, absl::Duration limit) {
  if (!socket_) return outcome_;
  TP_ASSIGN_OR_RETURN(const v1::KeeperMessage message,
                      Await({.interrupted = wait.interrupted}, limit));
  return FromProto(message.outcome());
}

void KeeperLink::GiveUp(const absl::Status& cause) {
  socket_.reset();
  protection_.Clear();
  outcome_ = InContext("the keeper has failed", cause);
  warn_("keeper",
        absl::StrCat("the keeper has failed, so no snapshot of this job will be rescued: ",
                     cause.message()));
}

void KeeperLink::Check(absl::Duration limit) {
  for (; socket_; limit = absl::ZeroDuration()) {
    const auto received = socket_->Receive(limit);
    if (!received.ok()) return GiveUp(received.status());
    const std::optional<v1::KeeperMessage>& message = *received;
    if (!message) return;
    if (message->has_protection()) protection_ = message->protection();
    if (!message->has_outcome()) continue;
    const absl::Status outcome = FromProto(message->outcome());
    if (!outcome.ok()) return GiveUp(outcome);
    // The keeper has ended a rescue because another rank has died, as the caller soon finds out.
    socket_.reset();
    protection_.Clear();
  }
}

std::function<void(uint64_t)> KeeperLink::WholeTeller() const {
  return [weak = std::weak_ptr(socket_)](uint64_t snapshot) {
    v1::KeeperMessage message;
    message.set_whole(snapshot);
    if (const auto socket = weak.lock()) socket->Send(message).IgnoreError();
  };
}

void KeeperLink::NoteSnapshot() {
  if (socket_ && !std::exchange(has_snapshots_, true)) ReportSnapshots();
}

void KeeperLink::End() {
  v1::KeeperMessage message;
  message.mutable_end();
  if (socket_) socket_->Send(message).IgnoreError();
}

}  // namespace tiepoint
