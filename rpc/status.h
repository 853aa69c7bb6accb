#ifndef TIEPOINT_RPC_STATUS_H_
#define TIEPOINT_RPC_STATUS_H_

#include <grpcpp/support/status.h>

#include <string_view>

#include "absl/status/status.h"

namespace tiepoint {

// The error's kind travels in the details.
grpc::Status ToGrpc(const absl::Status& status);

// A failure that came from gRPC itself, not from our server, is said to concern `peer`.
absl::Status FromGrpc(const grpc::Status& status, std::string_view peer);

// Whether the same call might work over a new connection.
bool IsConnectionLost(const absl::Status& status);

}  // namespace tiepoint

#endif  // TIEPOINT_RPC_STATUS_H_
