#ifndef TIEPOINT_AVERAGE_AVERAGE_H_
#define TIEPOINT_AVERAGE_AVERAGE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "convert/convert.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/options.h"

namespace tiepoint {

// Each source costs buffers and open files.
inline constexpr int kMaxAveraged = 100;
absl::Status CheckAveragedCount(int64_t count);

// Opens the newest `count` sound commits on the line of `run`. kNotFound if it has fewer.
absl::StatusOr<std::vector<Checkpoint>> OpenLastSound(const std::string& run, int count,
                                                      const ConnectOptions& connect);

// Commits the mean of the sources' models as `name` in the run `target`, beside that run's line.
// It sums in float64, and its memory does not grow with the tensors. The ties, the attached files
// and what is no weight are those of the newest source, which is the one with the highest step.
//
// A layout error names the first difference between the sources' names, shapes, dtypes or ties.
absl::StatusOr<Info> Average(std::vector<Checkpoint> sources, const std::string& target,
                             const std::string& name, const ConnectOptions& connect, bool overwrite,
                             const Progress& progress);

}  // namespace tiepoint

#endif  // TIEPOINT_AVERAGE_AVERAGE_H_
