#include "client/embedded/bootstrap.h"

#include <unistd.h>

#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/posix.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "base/warnings.h"
#include "client/run/target.h"
#include "client/session/stall_timer.h"
#include "rpc/status.h"
#include "store/catalogue/retention.h"

namespace tiepoint {
namespace {

absl::Status CheckOptions(const JobOptions& options, v1::Retention& retention) {
  if (options.world_size < 1 || options.rank < 0 || options.rank >= options.world_size) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no rank ", options.rank, " in a world of ", options.world_size));
  }
  TP_RETURN_IF_ERROR(CheckTimeout(options.connect.timeout));
  retention = RetentionOf(options);
  return CheckRetention(retention);
}

// The part of connecting that comes before the invitation is broadcast.
absl::StatusOr<Target> Prepare(std::string_view text, const JobOptions& options,
                               Bootstrap& bootstrap, v1::Invitation& invitation) {
  TP_RETURN_IF_ERROR(CheckOptions(options, bootstrap.retention));
  TP_ASSIGN_OR_RETURN(Target target, Target::ParseRun(text));
  if (target.daemon) return target;
  if (options.world_size > 1 && !options.broadcast && options.coordinator.empty()) {
    return absl::InvalidArgumentError(
        "ranks that save without a daemon need a way to find rank 0: a launcher's rendezvous, or "
        "its address as `coordinator`");
  }
  if (options.rank == 0) {
    TP_ASSIGN_OR_RETURN(bootstrap.server,
                        EmbeddedServer::StartCoordinator(target.run, options, invitation));
  }
  return target;
}

// The part of connecting that comes after the broadcast.
absl::StatusOr<Bootstrap> Reach(Bootstrap bootstrap, const Target& target,
                                const JobOptions& options, bool is_invited) {
  v1::Invitation& invitation = bootstrap.invitation;
  v1::Join& join = bootstrap.join;
  join.set_rank(options.rank);
  join.set_world_size(options.world_size);
  join.set_host(HostId());
  join.set_rescued(options.rescue);
  join.set_trains(options.rescue || options.save_every_steps > 0 ||
                  options.save_every_time < absl::InfiniteDuration());
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  join.set_process(absl::StrCat("process ", getpid(), " on ", host.data()));
  // A launcher may use its job id again for a restart. The invitation's random id tells the two
  // launches apart.
  join.set_job_id(options.job_id + invitation.job_id());
  join.set_id_is_unique(!target.daemon || is_invited);
  if (target.daemon) {
    join.set_run(target.run);
    TP_ASSIGN_OR_RETURN(bootstrap.connection,
                        Connection::To(*target.daemon, kDaemonRole, options.connect.token));
    return bootstrap;
  }

  bootstrap.peer = Session::Peer::kRankZero;
  bootstrap.token = invitation.token();
  if (options.rank != 0 && !is_invited) {
    bootstrap.peer = Session::Peer::kStartingRankZero;
    invitation.set_address(options.coordinator);
    TP_ASSIGN_OR_RETURN(bootstrap.token, ChooseToken(options.connect.token));
  }
  TP_ASSIGN_OR_RETURN(Address address, Address::Parse(invitation.address()));
  if (bootstrap.server != nullptr && options.coordinator.empty()) address.host = "127.0.0.1";
  TP_ASSIGN_OR_RETURN(bootstrap.connection, Connection::To(address, "rank 0", bootstrap.token));
  return bootstrap;
}

}  // namespace

v1::Retention RetentionOf(const JobOptions& options) {
  v1::Retention retention;
  retention.set_keep_last(options.keep_last);
  retention.set_keep_best(options.keep_best);
  retention.set_best_metric(options.best_metric);
  retention.set_best_is_highest(options.best_is_highest);
  retention.set_keep_every(options.keep_every);
  retention.set_keep_state(options.keep_state);
  return retention;
}

absl::StatusOr<Bootstrap> Bootstrap::Connect(std::string_view text, const JobOptions& options) {
  Bootstrap bootstrap{.target = std::string(text)};
  v1::Invitation& invitation = bootstrap.invitation;
  const absl::StatusOr<Target> target = Prepare(text, options, bootstrap, invitation);
  if (options.broadcast) {
    invitation.set_job_id(RandomId());
    *invitation.mutable_failure() = ToProto(target.status());
    const absl::StatusOr<std::string> received = options.broadcast(invitation.SerializeAsString());
    // This rank's own failure may be why the others never came.
    TP_RETURN_IF_ERROR(target.status());
    TP_RETURN_IF_ERROR(received.status());
    if (!invitation.ParseFromString(*received) || invitation.job_id().empty()) {
      return absl::InvalidArgumentError("the broadcast did not deliver rank 0's message");
    }
  }
  TP_RETURN_IF_ERROR(target.status());
  TP_RETURN_IF_ERROR(InContext("rank 0", FromProto(invitation.failure())));
  return Reach(std::move(bootstrap), *target, options, options.broadcast != nullptr);
}

absl::StatusOr<Bootstrap> Bootstrap::Accept(std::string_view text, const JobOptions& options,
                                            const std::string& invitation) {
  Bootstrap bootstrap{.target = std::string(text)};
  if (!bootstrap.invitation.ParseFromString(invitation))
    return absl::InvalidArgumentError("the invitation cannot be parsed");
  TP_ASSIGN_OR_RETURN(const Target target, Target::ParseRun(text));
  return Reach(std::move(bootstrap), target, options, /*is_invited=*/true);
}

absl::StatusOr<std::unique_ptr<Session>> Bootstrap::Join(const JobOptions& options) {
  TP_ASSIGN_OR_RETURN(auto session, Session::Join(connection, join, options.connect, peer));
  if (session->start_writer()) StartWriter(options);
  return session;
}

void Bootstrap::StartWriter(const JobOptions& options) {
  // Without a token, rank 0 listens on loopback alone, and no other host may open a port either.
  if (token.empty()) return;
  auto writer = EmbeddedServer::StartWriter(target, options, connection.address(), token);
  if (writer.ok()) {
    server = *std::move(writer);
    return;
  }
  OncePerTopic(options.connect.on_warning)(
      "", absl::StrCat("the host of rank ", join.rank(),
                       " has no writer, so its bytes go over the network to the other hosts: ",
                       writer.status().message()));
}

}  // namespace tiepoint
