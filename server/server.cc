#include "server/server.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "rpc/server_stream.h"
#include "rpc/shared_memory.h"
#include "server/access.h"
#include "server/coordinator.h"
#include "server/services.h"
#include "server/writer.h"
#include "shard/status_macros.h"
#include "tiepoint/v1/coordinator.grpc.pb.h"
#include "tiepoint/v1/writer.grpc.pb.h"

namespace tiepoint {
namespace {

// A host that has vanished closes no connection, and only pings find that out. They are patient,
// as a rank that is merely stopped, in a debugger say, may come back.
constexpr int kPingIntervalMs = 5 * 60 * 1000;
constexpr int kPingTimeoutMs = 30 * 60 * 1000;

class CoordinatorService final : public v1::CoordinatorService::CallbackService {
 public:
  CoordinatorService(const ServerOptions& options, Coordinator& coordinator)
      : options_(options), coordinator_(coordinator) {}

  grpc::ServerBidiReactor<v1::AttendRequest, v1::AttendResponse>* Attend(
      grpc::CallbackServerContext* context) override {
    return ServerStream<v1::AttendRequest, v1::AttendResponse>::Serve<Coordinator::Stream>(
        CheckToken(options_, *context), coordinator_);
  }

 private:
  const ServerOptions& options_;
  Coordinator& coordinator_;
};

class WriterService final : public v1::WriterService::CallbackService {
 public:
  WriterService(const ServerOptions& options, Writer& writer)
      : options_(options), writer_(writer) {}

  grpc::ServerBidiReactor<v1::TransferRequest, v1::TransferResponse>* Transfer(
      grpc::CallbackServerContext* context) override {
    return ServerStream<v1::TransferRequest, v1::TransferResponse>::Serve<Writer::Stream>(
        CheckToken(options_, *context), writer_);
  }

 private:
  const ServerOptions& options_;
  Writer& writer_;
};

}  // namespace

struct Server::Parts {
  Parts(ServerOptions given, std::unique_ptr<MemoryDoor> door)
      : options(std::move(given)), writer(options, std::move(door)), coordinator(options, writer) {
    services.push_back(std::make_unique<CoordinatorService>(options, coordinator));
    services.push_back(std::make_unique<WriterService>(options, writer));
    services.push_back(MakeReaderService(options));
    services.push_back(MakeAdminService(options, coordinator));
  }

  ServerOptions options;
  Writer writer;
  Coordinator coordinator;
  std::vector<std::unique_ptr<grpc::Service>> services;
  std::unique_ptr<grpc::Server> server;
};

absl::StatusOr<std::unique_ptr<Server>> Server::Start(ServerOptions options) {
  if (options.memory < PoolBudget::CostOfWindow(options)) {
    return absl::InvalidArgumentError(absl::StrCat("the memory budget must be at least ",
                                                   PoolBudget::CostOfWindow(options) >> 20, "MiB"));
  }
  TP_ASSIGN_OR_RETURN(auto door, MemoryDoor::Open());
  auto parts = std::make_unique<Parts>(std::move(options), std::move(door));
  const std::string wanted = parts->options.listen.ToString();

  grpc::ServerBuilder builder;
  builder.AddListeningPort(wanted, grpc::InsecureServerCredentials(), &parts->options.listen.port);
  // Otherwise a second daemon would share the port, and each would get some of a job's ranks.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kPingIntervalMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs);
  builder.AddChannelArgument("grpc.http2.ping_timeout_ms", kPingTimeoutMs);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  for (const auto& service : parts->services) builder.RegisterService(service.get());
  parts->server = builder.BuildAndStart();
  if (parts->server == nullptr) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", wanted, "; the port may be taken, or the address not this host's"));
  }
  return std::unique_ptr<Server>(new Server(std::move(parts)));
}

Server::Server(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

Server::~Server() {
  parts_->coordinator.Stop();
  // Long enough for the last verdicts to go out.
  parts_->server->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(500));
}

const Address& Server::address() const { return parts_->options.listen; }

bool Server::Deserted() const { return parts_->coordinator.Deserted(); }

}  // namespace tiepoint
