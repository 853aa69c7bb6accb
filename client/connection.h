#ifndef TIEPOINT_CLIENT_CONNECTION_H_
#define TIEPOINT_CLIENT_CONNECTION_H_

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/options.h"
#include "rpc/wire.h"

namespace tiepoint {

inline constexpr std::string_view kDaemonRole = "the daemon";

// The way to one server. Copies share the channel.
class Connection {
 public:
  // It connects on first use. `role` is what errors call the server.
  static absl::StatusOr<Connection> To(const Address& address, std::string_view role,
                                       ConnectOptions options);

  // The same server over another TCP connection.
  Connection Separate() const;

  // Adds the token.
  void Authorize(grpc::ClientContext& context) const;
  // Adds the token and the deadline of a call that is answered in one piece.
  void Prepare(grpc::ClientContext& context) const;

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  const ConnectOptions& options() const { return options_; }
  // As in "the daemon at host:7461".
  const std::string& peer() const { return peer_; }

 private:
  Address address_;
  std::string peer_;
  ConnectOptions options_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_CONNECTION_H_
