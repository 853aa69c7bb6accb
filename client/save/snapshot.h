#ifndef TIEPOINT_CLIENT_SAVE_SNAPSHOT_H_
#define TIEPOINT_CLIENT_SAVE_SNAPSHOT_H_

#include <span>

#include "absl/status/status.h"
#include "base/posix.h"
#include "shard/geometry/fragment.h"

namespace tiepoint {

// The copy that an asynchronous save works from. Its memory is used again for the next, since
// filling fresh pages takes many times as long.
class Snapshot {
 public:
  // Copies each fragment whose memory has no owner, packed, and points it at the copy, which lasts
  // until the next call.
  absl::Status Take(std::span<Fragment> fragments);

 private:
  Mapping buffer_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_SAVE_SNAPSHOT_H_
