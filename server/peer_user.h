#ifndef TIEPOINT_SERVER_PEER_USER_H_
#define TIEPOINT_SERVER_PEER_USER_H_

#include <sys/types.h>

#include <string_view>

#include "absl/status/statusor.h"
#include "rpc/wire.h"

namespace tiepoint {

// The user who owns the client's end of a TCP connection to `server`, which is on loopback. `peer`
// is that end as gRPC spells it, such as "ipv4:127.0.0.1:5000" or "ipv6:%5B::1%5D:5000".
//
// It asks the kernel, takes some microseconds, and fails wherever the answer would be a guess: for
// a socket that is closed or not on this host, or a user whom our user namespace cannot name.
absl::StatusOr<uid_t> UserOfPeer(std::string_view peer, const Address& server);

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_PEER_USER_H_
