#ifndef TIEPOINT_SNAPSHOT_SPARED_H_
#define TIEPOINT_SNAPSHOT_SPARED_H_

#include <cstdint>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "client/session/reduce_stream.h"

namespace tiepoint {

// Which snapshot the ranks of a job with parity keep when a save, which is never skipped, takes one
// of their two buffers. They hear of a new parity at different moments. If some then kept the newer
// snapshot and some the older, neither would be whole.
class Spared {
 public:
  explicit Spared(JobPlace place) : stream_(std::move(place), v1::ReduceRequest::TOPIC_SPARED) {}

  // Collective. `save` is the number of the save's snapshot, and `heard` that of the newest whose
  // parity this rank has heard of. Only if a newer one `is_pending` does it wait for the others,
  // and it gives nothing if they do not come soon.
  absl::StatusOr<std::optional<uint64_t>> Agree(uint64_t save, uint64_t heard, bool is_pending,
                                                const WaitOptions& wait);

 private:
  ReduceStream stream_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SNAPSHOT_SPARED_H_
