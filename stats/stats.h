#ifndef TIEPOINT_STATS_STATS_H_
#define TIEPOINT_STATS_STATS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "convert/convert.h"
#include "stats/tally.h"
#include "tiepoint/client/checkpoint.h"

namespace tiepoint {

struct TensorStats {
  const TensorInfo* tensor = nullptr;  // of the checkpoint
  Magnitudes values;
};

// The floating-point tensors that `only`, which may be null, lets through. A tie is there once.
std::vector<const TensorInfo*> TensorsToTally(const Checkpoint& checkpoint, const NameFilter& only);

// Reads those tensors, in memory that does not grow with them. The ones with non-finite values come
// first, and then those with the largest value.
absl::StatusOr<std::vector<TensorStats>> StatsOf(const Checkpoint& checkpoint,
                                                 const NameFilter& only, const Progress& progress);

// An optimizer's count of steps grows by design, so it is never the suspect.
bool IsStepCount(const TensorInfo& tensor);

}  // namespace tiepoint

#endif  // TIEPOINT_STATS_STATS_H_
