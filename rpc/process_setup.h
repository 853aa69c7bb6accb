#ifndef TIEPOINT_RPC_PROCESS_SETUP_H_
#define TIEPOINT_RPC_PROCESS_SETUP_H_

#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"

namespace tiepoint {

// Call it before any use of gRPC. It has host names resolved as every other program does it, since
// gRPC's own resolver skips the system's modules, such as nss_slurm. GRPC_DNS_RESOLVER overrides
// it.
void InitializeGrpc();

// gRPC's settings for flow control, for both ends of a connection.
std::vector<std::pair<std::string, int>> FlowControlArguments();

// Raises this process's soft limit on descriptors, if serving that many ranks needs it.
// kResourceExhausted if the hard limit is too low.
absl::Status AllowConnectionsFrom(int ranks, bool takes_data = true);

}  // namespace tiepoint

#endif  // TIEPOINT_RPC_PROCESS_SETUP_H_
