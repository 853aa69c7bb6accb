#ifndef TIEPOINT_KEEPER_KEEPER_H_
#define TIEPOINT_KEEPER_KEEPER_H_

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/posix.h"

namespace tiepoint {

// The socket at `address`, on which ranks will come. With "-", a rank has started this process and
// given it the socket as its input. The process is then detached from that rank, so call this
// before any thread is started.
absl::StatusOr<Descriptor> OpenKeeper(const std::string& address);

// Stands in for each rank that comes, on a thread of its own.
//
// A keeper that a rank has started heeds no stop signal, since the whole job gets those at once,
// and returns when its last rank has ended. Any other returns once `is_signalled` has been true and
// its ranks have ended. If that takes longer than `drain`, it ends the process.
void RunKeeper(const Descriptor& listener, bool is_detached, absl::Duration drain,
               const std::function<bool()>& is_signalled);

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_KEEPER_H_
