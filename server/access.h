#ifndef TIEPOINT_SERVER_ACCESS_H_
#define TIEPOINT_SERVER_ACCESS_H_

#include "absl/status/status.h"
#include "base/retry_scope.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/status.h"
#include "rpc/status.h"
#include "server/options.h"

namespace tiepoint {

enum class Access { kRead, kWrite };

// kUnauthenticated unless the call carries one of the server's tokens, if it has any.
// kPermissionDenied if that is the read-only one and more is `needed`.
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
