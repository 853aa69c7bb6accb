#ifndef TIEPOINT_SERVER_ACCESS_H_
#define TIEPOINT_SERVER_ACCESS_H_

#include "absl/status/status.h"
#include "base/retry_scope.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/status.h"
#include "rpc/status.h"
#include "server/options.h"

namespace tiepoint {

// Who gets in. The first of these that a server has decides:
//
//   1. A token, or a read-only one: callers that send one of them.
//   2. An authority for client certificates: callers that TLS has let through.
//   3. `insecure`: anyone.
//   4. None of them: processes of the server's own user, on its host.
//
// Health checks and reflection tell nothing of the store, and are open to all who can connect.

enum class Access { kRead, kWrite };

// kInvalidArgument for a server that listens beyond loopback with none of 1 to 3, since it cannot
// tell who calls from another host.
absl::Status CheckListenAddress(const ServerOptions& options);

// kUnauthenticated unless the caller gets in. kPermissionDenied if it has the read-only token and
// more is `needed`.
absl::Status CheckAccess(const ServerOptions& options, const grpc::ServerContextBase& context,
                         Access needed);

absl::Status ReadOnlyError();

RetryLimit RetryLimitOf(const grpc::ServerContextBase& context);

// Runs `handle`, which returns an absl::Status, for a caller that has the access. Requests that a
// store turns away are repeated until just before the caller's deadline.
template <typename Handle>
grpc::Status WithAccess(const ServerOptions& options, const grpc::ServerContextBase* context,
                        Access needed, Handle handle) {
  const absl::Status admitted = CheckAccess(options, *context, needed);
  if (!admitted.ok()) return ToGrpc(admitted);
  const RetryScope retries(RetryLimitOf(*context));
  return ToGrpc(handle());
}

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_ACCESS_H_
