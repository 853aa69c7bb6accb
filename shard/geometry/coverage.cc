// Exact coverage without comparing boxes in pairs.
//
// A box is a signed sum of orthants, one for each corner: +1 where an even number of coordinates
// are at the box's far end, -1 otherwise. Orthants are linearly independent, so boxes add up to the
// whole tensor exactly if all their corners cancel but the origin. At the first corner left over,
// in row-major order, its sum is the number of boxes there less one: a gap or an overlap.

#include "shard/geometry/coverage.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/describe.h"
#include "shard/limits.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

void JoinReplicas(std::vector<Region>& regions) {
  const auto before = [](const Region& a, const Region& b) {
    return a.box.offset != b.box.offset ? a.box.offset < b.box.offset : a.box.size < b.box.size;
  };
  if (!std::ranges::is_sorted(regions, before)) std::ranges::sort(regions, before);
  size_t kept = 0;
  for (size_t i = 0; i < regions.size(); ++i) {
    if (kept > 0 && regions[kept - 1].box == regions[i].box) {
      auto& holders = regions[kept - 1].holders;
      holders.insert(holders.end(), regions[i].holders.begin(), regions[i].holders.end());
    } else if (kept++ != i) {
      regions[kept - 1] = std::move(regions[i]);
    }
  }
  regions.resize(kept);
  regions.shrink_to_fit();
  for (Region& region : regions) {
    auto& holders = region.holders;
    std::ranges::sort(holders, {},
                      [](const Holder& h) { return std::tuple(h.rank, h.slot, h.member); });
    // Tied names for one memory are one copy.
    const auto repeats =
        std::ranges::unique(holders, {}, [](const Holder& h) { return std::pair(h.rank, h.slot); });
    holders.erase(repeats.begin(), repeats.end());
  }
}

Box Intersect(Box a, const Box& b) {
  for (size_t axis = 0; axis < a.size.size(); ++axis) {
    const int64_t end = std::min(a.offset[axis] + a.size[axis], b.offset[axis] + b.size[axis]);
    a.offset[axis] = std::max(a.offset[axis], b.offset[axis]);
    a.size[axis] = std::max<int64_t>(end - a.offset[axis], 0);
  }
  return a;
}

std::string Describe(const Region& region) {
  std::vector<int> ranks;
  for (const Holder& holder : region.holders) ranks.push_back(holder.rank);
  return absl::StrCat(FormatBox(region.box), " on ", FormatRanks(ranks));
}

// Grows a missing element into a box that nobody holds.
Box GrowGap(const Grid& grid, const std::vector<Region>& regions, Box gap) {
  for (size_t axis = gap.size.size(); axis-- > 0;) {
    gap.size[axis] = grid.shape[axis] - gap.offset[axis];
    for (const Region& region : regions) {
      const Box common = Intersect(gap, region.box);
      if (Volume(common.size) > 0) gap.size[axis] = common.offset[axis] - gap.offset[axis];
    }
  }
  return gap;
}

absl::Status FaultAt(const Grid& grid, const std::vector<Region>& regions, int64_t element) {
  const Box point = BoxesOfRange(grid.shape, {element, element + 1}).front();
  std::vector<const Region*> found;
  std::vector<int> ranks;
  for (const Region& region : regions) {
    if (Volume(Intersect(point, region.box).size) > 0) found.push_back(&region);
    for (const Holder& holder : region.holders) ranks.push_back(holder.rank);
  }
  if (found.empty()) {
    return LayoutError(
        absl::StrCat("no rank holds the region ", FormatBox(GrowGap(grid, regions, point)), " of ",
                     FormatShape(grid.shape),
                     ranks.empty() ? "" : absl::StrCat("; the rest is on ", FormatRanks(ranks))));
  }
  return LayoutError(absl::StrCat(
      "the pieces ", Describe(*found[0]), " and ", Describe(*found[1]), " overlap in ",
      FormatBox(Intersect(found[0]->box, found[1]->box)), "; pieces must be disjoint or the same"));
}

absl::Status CheckCorners(const Grid& grid, const std::vector<Region>& regions) {
  // A corner on the tensor's far side changes no count inside it. The others are elements, and go
  // by their row-major number.
  const Shape strides = RowMajorStrides(grid.shape, 1);
  absl::flat_hash_map<int64_t, int64_t> sums = {{0, -1}};
  for (const Region& region : regions) {
    int64_t near = 0;
    Shape cuts;
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      near += region.box.offset[axis] * strides[axis];
      if (region.box.offset[axis] + region.box.size[axis] < grid.shape[axis]) {
        cuts.push_back(region.box.size[axis] * strides[axis]);
      }
    }
    if (cuts.size() > kMaxCutAxes) {
      return LayoutError(absl::StrCat("the piece ", Describe(region), " is cut on ", cuts.size(),
                                      " axes, more than the limit of ", kMaxCutAxes));
    }
    for (uint32_t far = 0; far < uint32_t{1} << cuts.size(); ++far) {
      int64_t corner = near;
      for (uint32_t bits = far; bits != 0; bits &= bits - 1) corner += cuts[std::countr_zero(bits)];
      const auto sum = sums.try_emplace(corner, 0).first;
      sum->second += std::popcount(far) % 2 == 0 ? 1 : -1;
      if (sum->second == 0) sums.erase(sum);
    }
  }
  if (sums.empty()) return absl::OkStatus();
  return FaultAt(grid, regions, std::ranges::min_element(sums)->first);
}

}  // namespace

absl::StatusOr<Cover> Cover::Of(const Grid& grid, std::vector<Region> regions) {
  if (grid.bytes == 0) return Cover();
  JoinReplicas(regions);
  TP_RETURN_IF_ERROR(CheckCorners(grid, regions));
  return PartOf(grid, std::move(regions));
}

Cover Cover::PartOf(const Grid& grid, std::vector<Region> regions) {
  Cover cover;
  cover.shared_ = std::make_shared<Shared>(std::move(regions));
  auto& [all, runs, reach, replicated] = *cover.shared_;
  runs.reserve(all.size());
  reach.reserve(all.size());
  for (const Region& region : all) {
    if (region.holders.size() > 1) replicated.push_back(static_cast<int>(runs.size()));
    runs.push_back(Runs::InTensor(region.box, grid.shape, grid.unit));
    reach.push_back(std::max(reach.empty() ? 0 : reach.back(), runs.back().Extent().end));
  }
  return cover;
}

void Cover::KeepLowestRanks() {
  if (replicated().empty()) return;
  Unshare();
  std::erase_if(shared_->replicated, [&](int region) {
    auto& holders = shared_->regions[region].holders;
    const int lowest = holders.front().rank;
    holders.erase(std::ranges::upper_bound(holders, lowest, {}, &Holder::rank), holders.end());
    return holders.size() == 1;
  });
}

void Cover::SetHolders(int region, absl::InlinedVector<Holder, 1> holders) {
  Unshare();
  if (holders.size() == 1) std::erase(shared_->replicated, region);
  shared_->regions[region].holders = std::move(holders);
}

void Cover::Unshare() {
  if (shared_.use_count() > 1) shared_ = std::make_shared<Shared>(*shared_);
}

}  // namespace tiepoint
