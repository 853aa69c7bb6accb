#include "client/rendezvous.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/target.h"
#include "shard/status_macros.h"
#include "shard/status_proto.h"
#include "store/folder_storage.h"
#include "store/names.h"

namespace tiepoint {
namespace {

absl::Status CheckOptions(const JobOptions& options) {
  if (options.world_size < 1 || options.rank < 0 || options.rank >= options.world_size) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no rank ", options.rank, " in a world of ", options.world_size));
  }
  if (options.keep_last < 0) {
    return absl::InvalidArgumentError(absl::StrCat("keep_last is ", options.keep_last));
  }
  return absl::OkStatus();
}

std::string AdvertisedHost(const JobOptions& options) {
  if (options.advertised_host.empty()) {
    std::array<char, HOST_NAME_MAX + 1> name{};
    gethostname(name.data(), HOST_NAME_MAX);
    return name.data();
  }
  const std::string& host = options.advertised_host;
  return absl::StrContains(host, ':') && !host.starts_with('[') ? absl::StrCat("[", host, "]")
                                                                : host;
}

// Starts rank 0's server, and says in the invitation how to reach it.
absl::Status StartServer(const std::string& folder, const JobOptions& options, Rendezvous& meeting,
                         v1::Invitation& invitation) {
  ServerOptions server{.root_is_run = true, .token = RandomId()};
  TP_ASSIGN_OR_RETURN(server.storage, OpenFolderStorage(folder));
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
  TP_ASSIGN_OR_RETURN(meeting.server, Server::Start(std::move(server)));
  invitation.set_address(Address{host, meeting.server->address().port}.ToString());
  return absl::OkStatus();
}

// All that comes before the broadcast.
absl::StatusOr<Target> Prepare(std::string_view text, const JobOptions& options,
                               Rendezvous& meeting, v1::Invitation& invitation) {
  TP_RETURN_IF_ERROR(CheckOptions(options));
  TP_ASSIGN_OR_RETURN(Target target, Target::ParseRun(text));
  if (target.daemon) return target;
  if (options.world_size > 1 && !options.broadcast && options.coordinator.empty()) {
    return absl::InvalidArgumentError(
        "ranks that save to a folder need a way to find rank 0: a launcher's rendezvous, or its "
        "address as `coordinator`");
  }
  if (options.rank == 0) TP_RETURN_IF_ERROR(StartServer(target.run, options, meeting, invitation));
  return target;
}

}  // namespace

absl::StatusOr<Rendezvous> Rendezvous::Meet(std::string_view text, const JobOptions& options) {
  Rendezvous meeting;
  v1::Invitation invitation;
  const absl::StatusOr<Target> target = Prepare(text, options, meeting, invitation);
  if (options.broadcast) {
    invitation.set_job_id(RandomId());
    *invitation.mutable_failure() = ToProto(target.status());
    TP_ASSIGN_OR_RETURN(const std::string received,
                        options.broadcast(invitation.SerializeAsString()));
    if (!invitation.ParseFromString(received) || invitation.job_id().empty()) {
      return absl::InvalidArgumentError("the broadcast did not deliver rank 0's message");
    }
  }
  TP_RETURN_IF_ERROR(target.status());
  TP_RETURN_IF_ERROR(InContext("rank 0", FromProto(invitation.failure())));

  v1::Join& join = meeting.join;
  join.set_rank(options.rank);
  join.set_world_size(options.world_size);
  // A launcher may use its id again for a restart, and the random one tells the two apart.
  join.set_job_id(options.job_id + invitation.job_id());
  join.set_id_is_unique(!target->daemon || options.broadcast);
  if (target->daemon) {
    join.set_run(target->run);
    TP_ASSIGN_OR_RETURN(meeting.connection,
                        Connection::To(*target->daemon, kDaemonRole, options.connect));
    return meeting;
  }

  ConnectOptions connect = options.connect;
  meeting.server_may_be_starting = options.rank != 0 && !options.broadcast;
  if (meeting.server_may_be_starting) {
    invitation.set_address(options.coordinator);
  } else {
    connect.token = invitation.token();
  }
  TP_ASSIGN_OR_RETURN(Address address, Address::Parse(invitation.address()));
  if (options.rank == 0 && options.coordinator.empty()) address.host = "127.0.0.1";
  TP_ASSIGN_OR_RETURN(meeting.connection, Connection::To(address, "rank 0", std::move(connect)));
  return meeting;
}

}  // namespace tiepoint
