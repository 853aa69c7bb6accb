#ifndef TIEPOINT_CLIENT_LOAD_HOST_RING_H_
#define TIEPOINT_CLIENT_LOAD_HOST_RING_H_

#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "base/posix.h"
#include "client/load/load.h"
#include "client/load/read_ring.h"
#include "rpc/shared_memory.h"

namespace tiepoint {

// One rank's place in the ReadRing of its host, whose memory the lowest rank there makes.
class HostRing {
 public:
  // All ranks of a load call it. It fails only if they cannot meet. A rank that is alone on its
  // host, or cannot have the memory, goes without a ring.
  absl::Status Join(LoadPeers& peers, ChunkNeeds needs);

  // Null if this rank goes without a ring.
  ReadRing* ring() { return ring_ ? &*ring_ : nullptr; }
  void Leave() { ring_.reset(); }

 private:
  std::unique_ptr<FdServer> server_;
  std::unique_ptr<SharedMemory> made_;
  Mapping mapped_;
  std::optional<ReadRing> ring_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_LOAD_HOST_RING_H_
