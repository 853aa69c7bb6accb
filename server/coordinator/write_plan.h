#ifndef TIEPOINT_SERVER_COORDINATOR_WRITE_PLAN_H_
#define TIEPOINT_SERVER_COORDINATOR_WRITE_PLAN_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/hash/hash.h"
#include "base/random_id.h"
#include "server/coordinator/window_placement.h"
#include "shard/geometry/runs.h"
#include "shard/plan/merge_plan.h"
#include "store/format/file_plan.h"

namespace tiepoint {

// What follows from the ranks' layouts, and can be used again while they stay the same.
struct SavePlan {
  MergePlan merge;
  FilePlan files;
};

// Sums windows up, so that two sets of them can be compared without keeping either.
struct WindowTally {
  void Add(int file, ByteRange range) {
    ++count;
    hashes += absl::HashOf(file, range.begin, range.end);
  }
  friend bool operator==(const WindowTally&, const WindowTally&) = default;

  int64_t count = 0;
  uint64_t hashes = 0;
};

// Which writer writes which stretches of the files, and whom it may ask for their bytes. It holds
// while the plan and the writers' and ranks' hosts stay the same. Immutable.
class WritePlan {
 public:
  struct Sample {
    int file = 0;
    int64_t byte = 0;
  };
  struct Share {
    int writer = 0;
    // Ascending.
    std::vector<int> files;
    // The windows that the writer must derive from its plan, and write.
    WindowTally windows;
    // Bytes to read back: its last in a file that other writers write too, and its first in each
    // such file, or in some if they are very many. Without such a file, its last and its first.
    std::vector<Sample> samples;
    std::string plan;  // a serialised v1::SharePlan
  };

  WritePlan(std::shared_ptr<const SavePlan> plan, WindowSizes sizes, const Hosts& hosts);

  // Unique to this plan.
  const std::string& id() const { return id_; }
  const SavePlan& plan() const { return *plan_; }
  WindowSizes sizes() const { return sizes_; }
  // Ascending by writer. A writer with nothing to write has none.
  const std::vector<Share>& shares() const { return shares_; }
  // The shares that may need bytes from this rank.
  const std::vector<int>& SharesOf(int rank) const { return shares_of_[rank]; }

 private:
  std::string id_ = RandomId();
  std::shared_ptr<const SavePlan> plan_;
  WindowSizes sizes_;
  std::vector<Share> shares_;
  std::vector<std::vector<int>> shares_of_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_WRITE_PLAN_H_
