#include "rpc/connection.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <cstdlib>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/status_macros.h"
#include "rpc/process_setup.h"

namespace tiepoint {

namespace {

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> TlsFromEnvironment() {
  grpc::SslCredentialsOptions tls;
  for (const auto& [variable, contents] : {std::pair{"TIEPOINT_TLS_CA", &tls.pem_root_certs},
                                           {"TIEPOINT_TLS_CERT", &tls.pem_cert_chain},
                                           {"TIEPOINT_TLS_KEY", &tls.pem_private_key}}) {
    const char* path = std::getenv(variable);
    if (path == nullptr || *path == '\0') continue;
    absl::StatusOr<std::string> read = ReadCredentials(path);
    if (!read.ok())
      return absl::InvalidArgumentError(absl::StrCat(variable, ": ", read.status().message()));
    *contents = *std::move(read);
  }
  if (tls.pem_cert_chain.empty() != tls.pem_private_key.empty()) {
    return absl::InvalidArgumentError(
        "set both of TIEPOINT_TLS_CERT and TIEPOINT_TLS_KEY, or neither");
  }
  return grpc::SslCredentials(tls);
}

}  // namespace

absl::StatusOr<Connection> Connection::To(const Address& address, std::string_view role,
                                          std::string token) {
  InitializeGrpc();
  Connection connection;
  TP_ASSIGN_OR_RETURN(connection.token_, ChooseToken(std::move(token)));
  connection.credentials_ = grpc::InsecureChannelCredentials();
  if (address.tls) {
    TP_ASSIGN_OR_RETURN(connection.credentials_, TlsFromEnvironment());
  }
  return connection.Beside(address, role);
}

Connection Connection::Beside(Address address, std::string_view role) const {
  Connection other = *this;
  other.peer_ = absl::StrCat(role, " at ", address.ToString());
  other.address_ = std::move(address);
  return other.Separate();
}

Connection Connection::Separate() const {
  grpc::ChannelArguments arguments;
  // Clusters set http_proxy for the way out, and it does not lead to their own nodes.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Channels with equal arguments would otherwise share one TCP connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Retries keep a copy of what a stream has sent, which may point into a rank's memory.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  // A server's host that has vanished closes no connection. Its successor may be waiting.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 60'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 5'000);
  for (const auto& [name, value] : FlowControlArguments()) arguments.SetInt(name, value);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  Connection separate = *this;
  // With the scheme given, a host called "unix" is still a host.
  separate.channel_ = grpc::CreateCustomChannel(absl::StrCat("dns:///", address_.ToString()),
                                                credentials_, arguments);
  return separate;
}

void Connection::Authorize(grpc::ClientContext& context) const {
  if (token_.empty()) return;
  context.AddMetadata(std::string(kTokenHeader), absl::StrCat(kTokenPrefix, token_));
}

void Connection::Prepare(grpc::ClientContext& context, absl::Duration timeout) const {
  Authorize(context);
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
}

}  // namespace tiepoint
