#ifndef TIEPOINT_RPC_CONNECTION_H_
#define TIEPOINT_RPC_CONNECTION_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/security/credentials.h"
#include "rpc/wire.h"

namespace tiepoint {

inline constexpr std::string_view kDaemonRole = "the daemon";

// The way to one server. Copies share the channel.
class Connection {
 public:
  // It connects on first use. `role` is what errors call the server. For TLS, TIEPOINT_TLS_CA,
  // TIEPOINT_TLS_CERT and TIEPOINT_TLS_KEY name the files, if there are any.
  static absl::StatusOr<Connection> To(const Address& address, std::string_view role,
                                       std::string token);

  // The same server over another TCP connection.
  Connection Separate() const;
  // Another server, with the same credentials.
  Connection Beside(Address address, std::string_view role) const;

  // Adds the token.
  void Authorize(grpc::ClientContext& context) const;
  // Adds the token and the deadline of a call that is answered in one piece.
  void Prepare(grpc::ClientContext& context, absl::Duration timeout) const;

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  const Address& address() const { return address_; }
  // As in "the daemon at host:7461".
  const std::string& peer() const { return peer_; }

 private:
  Address address_;
  std::string peer_;
  std::string token_;
  std::shared_ptr<grpc::ChannelCredentials> credentials_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_RPC_CONNECTION_H_
