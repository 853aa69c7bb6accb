#ifndef TIEPOINT_SHARD_GEOMETRY_COVERAGE_H_
#define TIEPOINT_SHARD_GEOMETRY_COVERAGE_H_

#include <cstddef>
#include <cstdint>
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
  int32_t fragment = 0;  // its number on that rank, or the complement for Fragment::Alone
  int32_t member = 0;    // which name of a tie it was declared under
};

// A box of a tensor's grid, and who has it. Several holders are replicas.
struct Region {
  Box box;
  absl::InlinedVector<Holder, 1> holders;
};

// Regions that hold every element of a tensor exactly once.
class Cover {
 public:
  Cover() = default;

  // Joins equal boxes into replicas and checks the rest, in O(n log n). The boxes must be
  // non-empty and inside the grid. A layout error names a region that is missing or held twice.
  static absl::StatusOr<Cover> Of(const Grid& grid, std::vector<Region> regions);

  // Ordered by their first byte. Holders are ordered by rank.
  const std::vector<Region>& regions() const { return regions_; }

  // Calls visit(position in regions(), its runs) for each region that has a byte in `range`.
  template <typename Visit>
  void ForEachIn(const Grid& grid, ByteRange range, Visit visit) const;

  // Forgets all holders but the lowest rank of each region.
  void KeepLowestRanks();
  // Replaces those of one region.
  void SetHolders(size_t region, absl::InlinedVector<Holder, 1> holders) {
    regions_[region].holders = std::move(holders);
  }

 private:
  size_t FirstReaching(int64_t byte) const;

  std::vector<Region> regions_;
  // How far into the tensor the regions up to each one reach.
  std::vector<int64_t> reach_;
};

template <typename Visit>
void Cover::ForEachIn(const Grid& grid, ByteRange range, Visit visit) const {
  for (size_t i = FirstReaching(range.begin); i < regions_.size(); ++i) {
    const Runs runs = Runs::InTensor(regions_[i].box, grid.shape, grid.unit);
    if (runs.AddressOf(0) >= range.end) break;
    if (!runs.Packed(range).empty()) visit(i, runs);
  }
}

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_GEOMETRY_COVERAGE_H_
