#ifndef TIEPOINT_BASE_PARALLEL_H_
#define TIEPOINT_BASE_PARALLEL_H_

#include <cstddef>
#include <functional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace tiepoint {

// Runs task(index, worker) for each index below `count`, taken in order by at most `workers`
// threads. The calling thread only waits, and calls `poll`, if set, about every 50 ms. The first
// failure of either stops new tasks, and is returned once those under way have ended.
absl::Status ParallelFor(size_t count, int workers,
                         absl::FunctionRef<absl::Status(size_t index, int worker)> task,
                         const std::function<absl::Status()>& poll = nullptr);

// From now on, the calling thread and those that it starts get about a tenth of a contended core.
void YieldToTraining();

}  // namespace tiepoint

#endif  // TIEPOINT_BASE_PARALLEL_H_
