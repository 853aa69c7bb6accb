#ifndef TIEPOINT_SERVER_COORDINATOR_WRITE_PLAN_H_
#define TIEPOINT_SERVER_COORDINATOR_WRITE_PLAN_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "shard/geometry/coverage.h"
#include "shard/geometry/runs.h"
#include "shard/plan/merge_plan.h"
#include "store/format/file_plan.h"
#include "tiepoint/v1/roster.pb.h"

namespace tiepoint {

// What follows from the ranks' layouts, and can be used again while they stay the same.
struct SavePlan {
  MergePlan merge;
  FilePlan files;
};

// A plan's files cut into windows, and those dealt out to writers in consecutive shares of about
// equal size. It holds while the plan and the writers' and ranks' hosts stay the same. Immutable.
class WritePlan {
 public:
  // An aligned stretch of one planned file.
  struct FileRange {
    int file = 0;
    ByteRange range;
  };
  // What one window holds of one placement.
  struct Segment {
    size_t placement = 0;
    ByteRange in_tensor;
  };
  struct Share {
    int64_t first = 0;  // window
    int64_t end = 0;
  };

  // A small checkpoint goes to just the first few writers.
  WritePlan(std::shared_ptr<const SavePlan> plan, int64_t window_size,
            std::span<const std::string> writer_hosts, std::span<const std::string> rank_hosts);

  const SavePlan& plan() const { return *plan_; }
  // Every file in order, each in at least one window.
  const std::vector<FileRange>& windows() const { return windows_; }
  // By writer. None is empty.
  const std::vector<Share>& shares() const { return shares_; }
  // The writers that may ask this rank for bytes.
  const std::vector<int>& WritersOf(int rank) const { return writers_of_[rank]; }

  std::vector<Segment> SegmentsOf(const FileRange& place) const;
  v1::WindowPlan Describe(int writer, int64_t window) const;

 private:
  // The replicas on the writer's own host, or all if there are none. They take turns.
  absl::InlinedVector<const Holder*, 8> Candidates(int writer, const Region& region) const;

  std::shared_ptr<const SavePlan> plan_;
  std::vector<FileRange> windows_;
  std::vector<Share> shares_;
  // Hosts, as numbers.
  std::vector<int> writer_hosts_;
  std::vector<int> rank_hosts_;
  std::vector<std::vector<int>> writers_of_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_WRITE_PLAN_H_
