#include "client/embedded/embedded_server.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/random_id.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/warnings.h"
#include "rpc/process_setup.h"
#include "rpc/status.h"
#include "server/server.h"
#include "store/admin/save_status.h"
#include "store/catalogue/commit.h"
#include "store/names.h"
#include "store/open_storage.h"

namespace tiepoint {
namespace {

std::string AdvertisedHost(const JobOptions& options) {
  if (options.advertised_host.empty()) {
    std::array<char, HOST_NAME_MAX + 1> name{};
    gethostname(name.data(), HOST_NAME_MAX);
    return name.data();
  }
  return Address::HostOf(options.advertised_host);
}

// Checks the store at the start, so that a fault shows now and not at the first save. A job may
// only load, so a fault that hinders only saving is a warning.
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
    SaveStatusWriter::ClearDead(run);
  }
  return absl::OkStatus();
}

}  // namespace

EmbeddedServer::EmbeddedServer(std::unique_ptr<Server> server) : server_(std::move(server)) {}

EmbeddedServer::~EmbeddedServer() = default;

bool EmbeddedServer::Deserted() const { return server_->Deserted(); }

absl::StatusOr<std::unique_ptr<EmbeddedServer>> EmbeddedServer::StartWriter(
    const std::string& root, const JobOptions& job, const Address& coordinator,
    const std::string& token) {
  constexpr absl::Duration kLongestWait = absl::Seconds(10);
  ServerOptions options{.root_is_run = true,
                        .listen = {"[::]"},
                        .token = token,
                        .writer_of = coordinator,
                        .memory = job.memory};
  TP_RETURN_IF_ERROR(AllowConnectionsFrom(job.world_size));
  TP_ASSIGN_OR_RETURN(options.storage, OpenStorage(root));
  TP_ASSIGN_OR_RETURN(auto server, Server::Start(std::move(options)));
  // Wait for the writer to register, so that the job's first save can use it.
  for (const absl::Time end = absl::Now() + kLongestWait;
       IsConnectionLost(server->Registered()) && absl::Now() < end;) {
    absl::SleepFor(absl::Milliseconds(10));
  }
  TP_RETURN_IF_ERROR(server->Registered());
  return std::make_unique<EmbeddedServer>(std::move(server));
}

absl::StatusOr<std::unique_ptr<EmbeddedServer>> EmbeddedServer::StartCoordinator(
    const std::string& root, const JobOptions& options, v1::Invitation& invitation) {
  ServerOptions server{.root_is_run = true, .token = RandomId(), .memory = options.memory};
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
  } else if (options.world_size > 1 && !options.single_host) {
    // gRPC takes [::] for every address, IPv4 and IPv6.
    server.listen.host = "[::]";
    host = AdvertisedHost(options);
  }
  invitation.set_token(server.token);
  const Catalogue run(server.storage, "");
  TP_ASSIGN_OR_RETURN(auto started, Server::Start(std::move(server)));
  invitation.set_address(Address{host, started->address().port}.ToString());
  auto embedded = std::make_unique<EmbeddedServer>(std::move(started));
  embedded->status_ = std::make_unique<SaveStatusWriter>(
      run, std::bind_front(&Server::Saves, embedded->server_.get()));
  return embedded;
}

}  // namespace tiepoint
