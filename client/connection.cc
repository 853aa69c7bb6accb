#include "client/connection.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "client/patience.h"
#include "shard/status_macros.h"

namespace tiepoint {

absl::StatusOr<Connection> Connection::To(const Address& address, std::string_view role,
                                          ConnectOptions options) {
  TP_RETURN_IF_ERROR(CheckTimeout(options.timeout));
  TP_ASSIGN_OR_RETURN(options.token, ChooseToken(std::move(options.token)));
  Connection connection;
  connection.address_ = address;
  connection.peer_ = absl::StrCat(role, " at ", address.ToString());
  connection.options_ = std::move(options);
  return connection.Separate();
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
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  Connection separate = *this;
  // With the scheme given, a host called "unix" is still a host.
  separate.channel_ = grpc::CreateCustomChannel(absl::StrCat("dns:///", address_.ToString()),
                                                grpc::InsecureChannelCredentials(), arguments);
  return separate;
}

void Connection::Authorize(grpc::ClientContext& context) const {
  if (options_.token.empty()) return;
  context.AddMetadata(std::string(kTokenHeader), absl::StrCat(kTokenPrefix, options_.token));
}

void Connection::Prepare(grpc::ClientContext& context) const {
  Authorize(context);
  context.set_deadline(absl::ToChronoTime(absl::Now() + options_.timeout));
}

}  // namespace tiepoint
