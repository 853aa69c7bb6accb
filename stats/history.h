#ifndef TIEPOINT_STATS_HISTORY_H_
#define TIEPOINT_STATS_HISTORY_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "convert/convert.h"
#include "stats/tally.h"
#include "tiepoint/client/info.h"
#include "tiepoint/client/options.h"

namespace tiepoint {

// Of tensors times checkpoints. Each takes 32 bytes.
inline constexpr int64_t kMaxHistoryPoints = 10'000'000;

// How the tensors of a run have moved from commit to commit.
struct History {
  struct Series {
    TensorName name;
    // One for each of `checkpoints`, and nothing where that lacks the tensor or is damaged.
    std::vector<std::optional<Magnitudes>> points;
    // The largest factor by which the root mean square or the largest value has grown or shrunk
    // from one checkpoint to the next. It is infinite where non-finite values have appeared.
    double change = 1;
    // The position of the checkpoint that had that change.
    int at = 0;
  };

  // Oldest first. Info::damage also has what reading them has found.
  std::vector<Info> checkpoints;
  // The largest change first, but a model's tensor that has jumped comes before training state.
  // Among infinite changes, the earliest is first.
  std::vector<Series> tensors;
};

// Reads the newest `last` commits of `run`, or with 0 all of them. Diverged and abandoned ones
// count, and averages and stray copies do not. A damaged one gives a warning, and no points.
absl::StatusOr<History> HistoryOf(const std::string& run, const ConnectOptions& connect, int last,
                                  const NameFilter& only, const Progress& progress);

}  // namespace tiepoint

#endif  // TIEPOINT_STATS_HISTORY_H_
