#ifndef TIEPOINT_KEEPER_STAND_IN_H_
#define TIEPOINT_KEEPER_STAND_IN_H_

#include "absl/status/status.h"
#include "keeper/job_host.h"
#include "snapshot/keeper_socket.h"

namespace tiepoint {

// Stands in for the rank at the other end of `rank`, from the start of its job to the end.
//
// The stand-ins of all ranks form a job of their own at once, with rank 0's keeper or the daemon as
// its coordinator. So when a rank dies they know each other already, and a rescue is an ordinary
// save of theirs, from the newest snapshot that all of them have.
absl::Status StandIn(const KeeperSocket& rank, JobHosts& hosts);

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_STAND_IN_H_
