#include "server/server.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "rpc/process_setup.h"
#include "rpc/server_stream.h"
#include "rpc/shared_memory.h"
#include "server/access.h"
#include "server/coordinator/coordinator.h"
#include "server/coordinator/writer_registry.h"
#include "server/services/services.h"
#include "server/writer/writer.h"
#include "server/writer/writer_registration.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/retention.h"
#include "tiepoint/v1/coordinator.grpc.pb.h"
#include "tiepoint/v1/roster.grpc.pb.h"
#include "tiepoint/v1/writer.grpc.pb.h"

namespace tiepoint {
namespace {

// A host that has vanished closes no connection, and only pings find that out. They are patient,
// as a rank that is merely stopped, in a debugger say, may come back.
constexpr int kPingIntervalMs = 5 * 60 * 1000;
constexpr int kPingTimeoutMs = 30 * 60 * 1000;

// Recall blocks on storage, so it gets its own thread. Streams use gRPC's.
class CoordinatorService final
    : public v1::CoordinatorService::WithCallbackMethod_Attend<
          v1::CoordinatorService::WithCallbackMethod_Reduce<v1::CoordinatorService::Service>> {
 public:
  CoordinatorService(const ServerOptions& options, RunCache& runs, Coordinator& coordinator)
      : options_(options), runs_(runs), coordinator_(coordinator) {}

  grpc::ServerBidiReactor<v1::AttendRequest, v1::AttendResponse>* Attend(
      grpc::CallbackServerContext* context) override {
    const bool may_save = CheckAccess(options_, *context, Access::kWrite).ok();
    return ServerStream<v1::AttendRequest, v1::AttendResponse>::Serve<Coordinator::Stream>(
        CheckAccess(options_, *context, Access::kRead), coordinator_, may_save);
  }

  grpc::ServerBidiReactor<v1::ReduceRequest, v1::ReduceResponse>* Reduce(
      grpc::CallbackServerContext* context) override {
    const bool may_save = CheckAccess(options_, *context, Access::kWrite).ok();
    return ServerStream<v1::ReduceRequest, v1::ReduceResponse>::Serve<Coordinator::ReduceStream>(
        CheckAccess(options_, *context, Access::kRead), coordinator_, may_save);
  }

  grpc::Status Recall(grpc::ServerContext* context, const v1::RecallRequest* request,
                      v1::RecallResponse* response) override {
    return WithAccess(options_, context, Access::kWrite, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request->run()));
      TP_ASSIGN_OR_RETURN(std::optional<v1::Checkpoint> committed,
                          tiepoint::Recall(run, request->name(), request->attempt()));
      if (committed) *response->mutable_checkpoint() = *std::move(committed);
      return absl::OkStatus();
    });
  }

 private:
  const ServerOptions& options_;
  RunCache& runs_;
  Coordinator& coordinator_;
};

class RosterService final : public v1::RosterService::CallbackService {
 public:
  RosterService(const ServerOptions& options, WriterRegistry& registry)
      : options_(options), registry_(registry) {}

  grpc::ServerBidiReactor<v1::EnlistRequest, v1::EnlistResponse>* Enlist(
      grpc::CallbackServerContext* context) override {
    const std::string peer = context->peer();
    return ServerStream<v1::EnlistRequest, v1::EnlistResponse>::Serve<WriterRegistry::Stream>(
        CheckAccess(options_, *context, Access::kWrite), registry_, peer);
  }

 private:
  const ServerOptions& options_;
  WriterRegistry& registry_;
};

class WriterService final : public v1::WriterService::CallbackService {
 public:
  WriterService(const ServerOptions& options, Writer& writer)
      : options_(options), writer_(writer) {}

  grpc::ServerBidiReactor<v1::TransferRequest, v1::TransferResponse>* Transfer(
      grpc::CallbackServerContext* context) override {
    return ServerStream<v1::TransferRequest, v1::TransferResponse>::Serve<Writer::Stream>(
        CheckAccess(options_, *context, Access::kWrite), writer_);
  }

 private:
  const ServerOptions& options_;
  Writer& writer_;
};

std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const std::optional<TlsOptions>& tls) {
  if (!tls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      tls->client_ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                             : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = tls->client_ca;
  options.pem_key_cert_pairs.push_back({tls->key, tls->certificate});
  return grpc::SslServerCredentials(options);
}

}  // namespace

struct Server::Parts {
  Parts(ServerOptions given, std::unique_ptr<FdServer> fd_server)
      : options(std::move(given)),
        runs(options),
        watchers(options.storage, runs),
        writer(options, std::move(fd_server)),
        registry(options, writer),
        coordinator(options, runs, registry) {
    options.on_save = [this, also = std::move(options.on_save)](const SaveRecord& record) {
      if (record.status.ok()) watchers.Tell(record.run);
      if (also) also(record);
    };
    if (options.writes) services.push_back(std::make_unique<WriterService>(options, writer));
    if (options.writer_of) return;
    services.push_back(std::make_unique<CoordinatorService>(options, runs, coordinator));
    services.push_back(std::make_unique<RosterService>(options, registry));
    services.push_back(MakeReaderService(options, runs, watchers));
    services.push_back(MakeAdminService(options, runs, coordinator));
  }

  ServerOptions options;
  RunCache runs;
  RunWatchers watchers;
  Writer writer;
  WriterRegistry registry;
  Coordinator coordinator;
  std::vector<std::unique_ptr<grpc::Service>> services;
  std::unique_ptr<grpc::Server> server;
  std::unique_ptr<WriterRegistration> registration;
};

absl::StatusOr<std::unique_ptr<Server>> Server::Start(ServerOptions options) {
  TP_RETURN_IF_ERROR(CheckListenAddress(options));
  InitializeGrpc();
  if (options.window_size < options.storage->traits().smallest_window)
    options.window_size = 8 << 20;
  if (options.memory < PoolBudget::CostOfWindow(options)) {
    return absl::InvalidArgumentError(absl::StrCat("the memory budget must be at least ",
                                                   PoolBudget::CostOfWindow(options) >> 20, "MiB"));
  }
  TP_RETURN_IF_ERROR(CheckRetention(options.retention));
  Connection coordinator;
  if (options.writer_of) {
    TP_ASSIGN_OR_RETURN(coordinator,
                        Connection::To(*options.writer_of, "the coordinator", options.token));
  }
  TP_ASSIGN_OR_RETURN(auto fd_server, FdServer::Open());
  auto parts = std::make_unique<Parts>(std::move(options), std::move(fd_server));
  const std::string wanted = parts->options.listen.ToString();

  grpc::ServerBuilder builder;
  builder.AddListeningPort(wanted, CredentialsOf(parts->options.tls), &parts->options.listen.port);
  // Otherwise a second daemon would share the port, and each would get some of a job's ranks.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kPingIntervalMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs);
  builder.AddChannelArgument("grpc.http2.ping_timeout_ms", kPingTimeoutMs);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 10'000);
  for (const auto& [name, value] : FlowControlArguments()) builder.AddChannelArgument(name, value);
  // Calls that need a thread are refused past this.
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(2048));
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  for (const auto& service : parts->services) builder.RegisterService(service.get());
  parts->server = builder.BuildAndStart();
  if (parts->server == nullptr) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", wanted, "; the port may be taken, or the address not this host's",
        parts->options.tls ? ", or the TLS certificate and key may not fit" : ""));
  }
  if (parts->options.writer_of) {
    parts->registration =
        std::make_unique<WriterRegistration>(parts->options, std::move(coordinator), parts->writer);
  }
  return std::unique_ptr<Server>(new Server(std::move(parts)));
}

Server::Server(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

Server::~Server() {
  parts_->registration.reset();
  parts_->watchers.Stop();
  parts_->coordinator.Stop();
  parts_->writer.Reset();
  // Long enough for the last verdicts to go out.
  parts_->server->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(500));
}

const Address& Server::address() const { return parts_->options.listen; }

bool Server::Deserted() const { return parts_->coordinator.Deserted(); }

absl::Status Server::Registered() const {
  return parts_->registration == nullptr ? absl::OkStatus() : parts_->registration->state();
}

std::vector<v1::SaveProgress> Server::Saves() const { return parts_->coordinator.Saves(); }

int Server::SavesUnderWay() const { return static_cast<int>(parts_->coordinator.Saves().size()); }

void Server::Drain(const std::function<bool()>& give_up) {
  if (auto* health = parts_->server->GetHealthCheckService()) health->Shutdown();
  parts_->coordinator.Drain();
  while ((SavesUnderWay() > 0 || !parts_->writer.idle()) && !give_up())
    absl::SleepFor(absl::Milliseconds(10));
}

}  // namespace tiepoint
