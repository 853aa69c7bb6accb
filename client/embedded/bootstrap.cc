#include "client/embedded/bootstrap.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/posix.h"
#include "base/random_id.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "base/warnings.h"
#include "client/run/target.h"
#include "client/session/stall_timer.h"
#include "rpc/process_setup.h"
#include "rpc/status.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/retention.h"
#include "store/names.h"
#include "store/open_storage.h"

namespace tiepoint {
namespace {

absl::Status CheckOptions(const JobOptions& options, v1::Retention& retention) {
  if (options.world_size < 1 || options.rank < 0 || options.rank >= options.world_size) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no rank ", options.rank, " in a world of ", options.world_size));
  }
  TP_RETURN_IF_ERROR(CheckTimeout(options.connect.timeout));
  retention.set_keep_last(options.keep_last);
  retention.set_keep_best(options.keep_best);
  retention.set_best_metric(options.best_metric);
  retention.set_best_is_highest(options.best_is_highest);
  retention.set_keep_every(options.keep_every);
  return CheckRetention(retention);
}

std::string AdvertisedHost(const JobOptions& options) {
  if (options.advertised_host.empty()) {
    std::array<char, HOST_NAME_MAX + 1> name{};
    gethostname(name.data(), HOST_NAME_MAX);
    return name.data();
  }
  return Address::HostOf(options.advertised_host);
}

// So that what is wrong with the store shows now, and not at the first save. A job may only load,
// so what hinders saving alone is a warning.
absl::Status CheckStore(const std::shared_ptr<Storage>& storage, const ConnectOptions& options) {
  const RetryScope retries({.timeout = options.timeout});
  const Catalogue run(storage, "");
  if (!storage->traits().is_file_system) TP_RETURN_IF_ERROR(storage->List(kPrivateFolder).status());
  TP_RETURN_IF_ERROR(run.CheckIsRun());
  if (const std::filesystem::path path = storage->Locate("");
      storage->traits().is_file_system && path.filename() == kLatest) {
    std::error_code ignored;
    if (!exists(path, ignored) && exists(path.parent_path() / kClaimFolder, ignored))
      return NotARunError(path.native());
  }
  if (const absl::Status fit = CheckFit(run); !fit.ok()) {
    OncePerTopic(options.on_warning)(
        "", absl::StrCat("saves to ", Quote(storage->Locate("")), " will fail: ", fit.message()));
  } else if (storage->traits().is_file_system) {
    // The job may resume from a checkpoint whose overwrite crashed before the user's files were
    // back. The first save tries again, and reports a failure.
    ClearDeadAttempts(run.WithWarnings(OncePerTopic(options.on_warning))).IgnoreError();
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Server>> StartRegisteredWriter(const Bootstrap& bootstrap) {
  constexpr absl::Duration kLongestWait = absl::Seconds(10);
  ServerOptions options{.root_is_run = true,
                        .listen = {"[::]"},
                        .token = bootstrap.token,
                        .writer_of = bootstrap.connection.address()};
  TP_RETURN_IF_ERROR(AllowConnectionsFrom(bootstrap.join.world_size()));
  TP_ASSIGN_OR_RETURN(options.storage, OpenStorage(bootstrap.target));
  TP_ASSIGN_OR_RETURN(auto server, Server::Start(std::move(options)));
  // So that the first save has it already.
  for (const absl::Time end = absl::Now() + kLongestWait;
       IsConnectionLost(server->Registered()) && absl::Now() < end;) {
    absl::SleepFor(absl::Milliseconds(10));
  }
  TP_RETURN_IF_ERROR(server->Registered());
  return server;
}

// Starts rank 0's server, and says in the invitation how to reach it.
absl::Status StartServer(const std::string& root, const JobOptions& options, Bootstrap& bootstrap,
                         v1::Invitation& invitation) {
  ServerOptions server{.root_is_run = true, .token = RandomId()};
  TP_RETURN_IF_ERROR(AllowConnectionsFrom(options.world_size));
  TP_ASSIGN_OR_RETURN(server.storage, OpenStorage(root));
  TP_RETURN_IF_ERROR(CheckStore(server.storage, options.connect));
  std::string host = server.listen.host;
  if (!options.coordinator.empty()) {
    TP_ASSIGN_OR_RETURN(server.listen, Address::Parse(options.coordinator));
    host = server.listen.host;
    if (!options.broadcast) {
      TP_ASSIGN_OR_RETURN(server.token, ChooseToken(options.connect.token));
    }
    if (!server.listen.IsLoopback() && server.token.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat("rank 0 would listen on ", options.coordinator,
                       " for anyone; give all ranks the same TIEPOINT_TOKEN"));
    }
  } else if (options.world_size > 1 && !options.single_host) {
    // gRPC takes this for every address, of either family.
    server.listen.host = "[::]";
    host = AdvertisedHost(options);
  }
  invitation.set_token(server.token);
  TP_ASSIGN_OR_RETURN(bootstrap.server, Server::Start(std::move(server)));
  invitation.set_address(Address{host, bootstrap.server->address().port}.ToString());
  return absl::OkStatus();
}

// All that comes before the broadcast.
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
  if (options.rank == 0)
    TP_RETURN_IF_ERROR(StartServer(target.run, options, bootstrap, invitation));
  return target;
}

}  // namespace

absl::StatusOr<Bootstrap> Bootstrap::Connect(std::string_view text, const JobOptions& options) {
  Bootstrap bootstrap{.target = std::string(text)};
  v1::Invitation invitation;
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

  v1::Join& join = bootstrap.join;
  join.set_rank(options.rank);
  join.set_world_size(options.world_size);
  join.set_host(HostId());
  // A launcher may use its id again for a restart, and the random one tells the two apart.
  join.set_job_id(options.job_id + invitation.job_id());
  join.set_id_is_unique(!target->daemon || options.broadcast);
  if (target->daemon) {
    join.set_run(target->run);
    TP_ASSIGN_OR_RETURN(bootstrap.connection,
                        Connection::To(*target->daemon, kDaemonRole, options.connect.token));
    return bootstrap;
  }

  bootstrap.peer = Session::Peer::kRankZero;
  bootstrap.token = invitation.token();
  if (options.rank != 0 && !options.broadcast) {
    bootstrap.peer = Session::Peer::kStartingRankZero;
    invitation.set_address(options.coordinator);
    TP_ASSIGN_OR_RETURN(bootstrap.token, ChooseToken(options.connect.token));
  }
  TP_ASSIGN_OR_RETURN(Address address, Address::Parse(invitation.address()));
  if (options.rank == 0 && options.coordinator.empty()) address.host = "127.0.0.1";
  TP_ASSIGN_OR_RETURN(bootstrap.connection, Connection::To(address, "rank 0", bootstrap.token));
  return bootstrap;
}

void Bootstrap::StartWriter(const ConnectOptions& options) {
  // Without a token, rank 0 listens on loopback, and so must all.
  if (token.empty()) return;
  absl::StatusOr<std::unique_ptr<Server>> writer = StartRegisteredWriter(*this);
  if (writer.ok()) {
    server = *std::move(writer);
    return;
  }
  OncePerTopic(options.on_warning)(
      "", absl::StrCat("the host of rank ", join.rank(),
                       " has no writer, so its bytes go over the network to the other hosts: ",
                       writer.status().message()));
}

}  // namespace tiepoint
