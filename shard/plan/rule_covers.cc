#include "shard/plan/rule_covers.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/describe.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

// The slots of one tensor. They are in the order of each rank's fragments, and names for one memory
// share their slots.
class Slots {
 public:
  Slots(std::span<const std::span<const Given>> by_name, MergedTensor& tensor) {
    for (const std::span<const Given> of_name : by_name) {
      for (const Given& given : of_name) firsts_.push_back({KeyOf(given)});
    }
    std::ranges::sort(firsts_);
    firsts_.erase(std::unique(firsts_.begin(), firsts_.end()), firsts_.end());
    for (auto& [key, slot] : firsts_) {
      slot = static_cast<int>(tensor.fragments.size());
      const auto [group, first_fragment, box_count] = key;
      for (int box = 0; box < box_count; ++box) tensor.fragments.push_back(first_fragment + box);
    }
  }

  int FirstOf(const Given& given) const {
    return std::ranges::lower_bound(firsts_, KeyOf(given), {}, &First::key)->slot;
  }

 private:
  using Key = std::tuple<int, int, int>;
  struct First {
    Key key;
    int slot = 0;

    friend auto operator<=>(const First&, const First&) = default;
  };

  static Key KeyOf(const Given& given) {
    return {given.group, given.first_fragment, given.box_count};
  }

  absl::InlinedVector<First, 2> firsts_;
};

// Finds the bytes of one group of tied names. The source comes first.
absl::StatusOr<std::vector<Cover>> CoversOf(const MergedTensor& tensor,
                                            std::vector<std::vector<Region>> by_name) {
  // If all names are cut alike they are replicas, and may even fill each other's gaps.
  std::vector<Region> pooled;
  if (by_name.size() == 1) pooled.swap(by_name.front());
  for (const std::vector<Region>& regions : by_name)
    std::ranges::copy(regions, std::back_inserter(pooled));
  absl::StatusOr<Cover> together = Cover::Of(tensor.grid, std::move(pooled));
  if (together.ok()) return std::vector{*std::move(together)};
  std::vector<Cover> covers;
  for (size_t name = 0; name < by_name.size(); ++name) {
    if (by_name[name].empty()) continue;
    absl::StatusOr<Cover> cover = Cover::Of(tensor.grid, std::move(by_name[name]));
    if (!cover.ok())
      return InContext(absl::StrCat("as ", Quote(tensor.names[name].name)), cover.status());
    covers.push_back(*std::move(cover));
  }
  if (covers.empty()) return together.status();
  return covers;
}

}  // namespace

absl::Status RuleCovers::AddGroup(std::span<const int> ranks, std::span<const int32_t> rule_sizes) {
  std::vector<int64_t> begins = {0};
  for (const int32_t size : rule_sizes) begins.push_back(begins.back() + std::max(size, 0));
  for (const int rank : ranks) {
    if (ranks_[rank].boxes_size() != begins.back())
      return LayoutError(absl::StrCat("the boxes of rank ", rank, " are malformed"));
  }
  groups_.push_back({ranks, std::move(begins)});
  return absl::OkStatus();
}

bool RuleCovers::Fits(const Given& given, const Grid& grid) const {
  const std::vector<int64_t>& begins = groups_[given.group].rule_begins;
  // A scalar's boxes take no bytes to declare, so their number needs a bound of its own.
  return given.rule >= 0 && given.rule < std::ssize(begins) - 1 && given.box_count > 0 &&
         (!grid.shape.empty() || given.box_count <= 1024) &&
         begins[given.rule + 1] - begins[given.rule] ==
             2 * std::ssize(grid.shape) * given.box_count;
}

absl::Status RuleCovers::Apply(std::span<const std::span<const Given>> by_name, bool lowest_only,
                               MergedTensor& tensor) {
  const Slots slots(by_name, tensor);
  std::vector<int64_t> key = {tensor.grid.unit, lowest_only ? 1 : 0, std::ssize(tensor.grid.shape)};
  key.insert(key.end(), tensor.grid.shape.begin(), tensor.grid.shape.end());
  for (int name = 0; name < std::ssize(by_name); ++name) {
    for (const Given& given : by_name[name])
      key.insert(key.end(), {name, given.group, given.rule, given.box_count, slots.FirstOf(given)});
  }
  std::vector<Cover>& covers = made_[std::move(key)];
  if (covers.empty()) {
    std::vector<std::vector<Region>> regions(by_name.size());
    for (int name = 0; name < std::ssize(by_name); ++name) {
      for (const Given& given : by_name[name])
        TP_RETURN_IF_ERROR(
            AddRegions(given, tensor, {0, slots.FirstOf(given), name}, regions[name]));
    }
    TP_ASSIGN_OR_RETURN(covers, CoversOf(tensor, std::move(regions)));
    if (lowest_only) std::ranges::for_each(covers, &Cover::KeepLowestRanks);
  }
  tensor.source = covers.front();
  tensor.other_copies.assign(covers.begin() + 1, covers.end());
  return absl::OkStatus();
}

absl::Status RuleCovers::AddRegions(const Given& given, const MergedTensor& tensor, Holder first,
                                    std::vector<Region>& regions) const {
  const auto axes = std::ssize(tensor.grid.shape);
  const Group& group = groups_[given.group];
  for (const int rank : group.ranks) {
    const int64_t* numbers = ranks_[rank].boxes().data() + group.rule_begins[given.rule];
    for (int i = 0; i < given.box_count; ++i, numbers += 2 * axes) {
      Box box{Shape(numbers, numbers + axes), Shape(numbers + axes, numbers + (2 * axes))};
      if (!Contains(tensor.grid.shape, box) || Volume(box.size) == 0) {
        return LayoutError(absl::StrCat(
            "on rank ", rank, ", a piece of size ", FormatShape(box.size), " at ",
            FormatShape(box.offset), " is empty or outside the shape ", FormatShape(tensor.shape)));
      }
      const Holder holder{rank, first.slot + i, first.member};
      if (!regions.empty() && regions.back().box == box) {
        regions.back().holders.push_back(holder);
      } else {
        regions.push_back({std::move(box), {holder}});
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace tiepoint
