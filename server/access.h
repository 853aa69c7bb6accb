#ifndef TIEPOINT_SERVER_ACCESS_H_
#define TIEPOINT_SERVER_ACCESS_H_

#include <grpcpp/server_context.h>

#include "absl/status/status.h"
#include "rpc/status.h"
#include "server/options.h"

namespace tiepoint {

// kUnauthenticated unless the call carries the server's token, if it has one.
absl::Status CheckToken(const ServerOptions& options, const grpc::ServerContextBase& context);

// Runs `handle`, which returns an absl::Status, for a caller that has the token.
template <typename Handle>
grpc::Status WithAccess(const ServerOptions& options, const grpc::ServerContextBase* context,
                        Handle handle) {
  const absl::Status admitted = CheckToken(options, *context);
  return ToGrpc(admitted.ok() ? handle() : admitted);
}

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_ACCESS_H_
