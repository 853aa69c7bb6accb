#include "keeper/peers/peer_server.h"

#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <chrono>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/posix.h"
#include "base/random_id.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"
#include "rpc/process_setup.h"

namespace tiepoint {

PeerServer::PeerServer() : access_{.token = RandomId(), .read_only_token = RandomId()} {}

absl::Status PeerServer::Start(const std::string& host, std::span<grpc::Service* const> services) {
  InitializeGrpc();
  Address address{host, 0};
  grpc::ServerBuilder builder;
  // gRPC takes [::] for every address, of either family.
  builder.AddListeningPort(address.IsLoopback() ? address.ToString() : "[::]:0",
                           grpc::InsecureServerCredentials(), &address.port);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 10'000);
  // A thread is kept for each call that is usually under way.
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 32);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  for (grpc::Service* service : services) builder.RegisterService(service);
  server_ = builder.BuildAndStart();
  if (server_ == nullptr) return absl::UnavailableError("the keeper cannot listen on any port");
  keeper_.set_address(address.ToString());
  keeper_.set_host(HostId());
  keeper_.set_token(access_.token);
  keeper_.set_read_only_token(access_.read_only_token);
  return absl::OkStatus();
}

void PeerServer::Stop() {
  // Long enough for the last answers to go out.
  if (server_) server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
  server_.reset();
}

std::string OwnHostTowards(const Address& other) {
  const std::string name(absl::StripSuffix(absl::StripPrefix(other.host, "["), "]"));
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(name.c_str(), absl::StrCat(other.port).c_str(), &hints, &found) != 0)
    return other.host;
  const absl::Cleanup free_found = [&] { freeaddrinfo(found); };
  for (const addrinfo* one = found; one != nullptr; one = one->ai_next) {
    // This picks a route, and sends nothing.
    const Descriptor fd(socket(one->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_storage storage{};
    auto* own = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof(storage);
    std::array<char, NI_MAXHOST> text{};
    if (connect(fd.get(), one->ai_addr, one->ai_addrlen) != 0 ||
        getsockname(fd.get(), own, &size) != 0 ||
        getnameinfo(own, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
      continue;
    }
    const Address address{Address::HostOf(text.data()), 0};
    if (!address.IsLoopback()) return address.host;
  }
  return other.host;
}

}  // namespace tiepoint
