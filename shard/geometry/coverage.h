#ifndef TIEPOINT_SHARD_GEOMETRY_COVERAGE_H_
#define TIEPOINT_SHARD_GEOMETRY_COVERAGE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shard/geometry/geometry.h"
#include "shard/geometry/runs.h"
#include "tiepoint/shard/piece.h"

namespace tiepoint {

// One copy of a region.
struct Holder {
  int32_t rank = 0;
  int32_t slot = 0;    // where each tensor of the cover lists the number of this fragment
  int32_t member = 0;  // which name of a tie it was declared under
};

// A box of a tensor's grid, and who has it. Several holders are replicas.
struct Region {
  Box box;
  absl::InlinedVector<Holder, 1> holders;
};

// Regions that hold every element of a grid exactly once. All tensors that are cut alike have
// copies of one cover, which share their regions.
class Cover {
 public:
  Cover() = default;

  // Joins equal boxes into replicas and checks the rest, in O(n log n). The boxes must be
  // non-empty and inside the grid. A layout error names a region that is missing or held twice.
  static absl::StatusOr<Cover> Of(const Grid& grid, std::vector<Region> regions);
  // Some of the regions of a cover, in its order.
  static Cover PartOf(const Grid& grid, std::vector<Region> regions);

  // Ordered by their first byte. Holders are ordered by rank.
  std::span<const Region> regions() const {
    return shared_ == nullptr ? std::span<const Region>() : shared_->regions;
  }
  // The positions of those that have several holders.
  std::span<const int> replicated() const {
    return shared_ == nullptr ? std::span<const int>() : shared_->replicated;
  }
  const Runs& RunsOf(size_t region) const { return shared_->runs[region]; }
  // Equal for the copies of one cover.
  const void* id() const { return shared_.get(); }

  // Calls visit(position in regions(), its runs) for each region that has a byte in `range`.
  template <typename Visit>
  void ForEachIn(ByteRange range, Visit visit) const;

  // These two change only this Cover, and not the copies that shared its regions. KeepLowestRanks
  // forgets all holders but the lowest rank of each region.
  void KeepLowestRanks();
  // Keeps only these holders of one region.
  void SetHolders(int region, absl::InlinedVector<Holder, 1> holders);

 private:
  struct Shared {
    std::vector<Region> regions;
    std::vector<Runs> runs;
    // How far into the tensor the regions up to each one reach.
    std::vector<int64_t> reach;
    std::vector<int> replicated;
  };

  void Unshare();

  std::shared_ptr<Shared> shared_;
};

template <typename Visit>
void Cover::ForEachIn(ByteRange range, Visit visit) const {
  if (shared_ == nullptr) return;
  const auto& [regions, runs, reach, replicated] = *shared_;
  for (size_t i = std::ranges::upper_bound(reach, range.begin) - reach.begin();
       i < runs.size() && runs[i].origin() < range.end; ++i) {
    if (!runs[i].Packed(range).empty()) visit(i, runs[i]);
  }
}

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_GEOMETRY_COVERAGE_H_
