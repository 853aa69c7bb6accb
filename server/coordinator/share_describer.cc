#include "server/coordinator/share_describer.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"

namespace tiepoint {
namespace {

// Adds `range`, joined to the last of `ranges` if the two touch.
void Include(std::vector<ByteRange>& ranges, ByteRange range) {
  if (ranges.empty() || range.begin > ranges.back().end || range.end < ranges.back().begin)
    return ranges.push_back(range);
  ByteRange& last = ranges.back();
  last = {std::min(last.begin, range.begin), std::max(last.end, range.end)};
}

// The positions of the regions that have a byte in `ranges`, ascending.
std::vector<size_t> RegionsIn(const Cover& cover, std::vector<ByteRange> ranges) {
  std::ranges::sort(ranges, {}, &ByteRange::begin);
  std::vector<ByteRange> joined;
  for (const ByteRange range : ranges) Include(joined, range);
  absl::flat_hash_set<size_t> found;
  for (const ByteRange range : joined) {
    if (found.size() == cover.regions().size()) break;
    cover.ForEachIn(range, [&](size_t region, const Runs&) { found.insert(region); });
  }
  std::vector<size_t> regions(found.begin(), found.end());
  std::ranges::sort(regions);
  return regions;
}

// The replicas that are to take turns: those among `near_ranks`, or a few others if there are none.
absl::InlinedVector<Holder, 8> ChooseHolders(const Region& region, std::span<const int> near_ranks,
                                             size_t turn) {
  const auto& holders = region.holders;
  absl::InlinedVector<Holder, 8> chosen;
  for (const int rank : holders.size() == 1 ? std::span<const int>() : near_ranks) {
    const auto* found = std::ranges::lower_bound(holders, rank, {}, &Holder::rank);
    if (found != holders.end() && found->rank == rank) chosen.push_back(*found);
  }
  if (!chosen.empty()) return chosen;
  // Take holders that lie far apart in rank, as those are likely to be on different hosts.
  const size_t count = std::min<size_t>(holders.size(), 8);
  for (size_t i = 0; i < count; ++i)
    chosen.push_back(holders[(turn + (i * holders.size() / count)) % holders.size()]);
  return chosen;
}

}  // namespace

ShareDescriber::ShareDescriber(const MergePlan& merge, const FilePlan& files, const Hosts& hosts)
    : merge_(merge), files_(files), hosts_(hosts) {
  absl::flat_hash_map<const void*, int> numbers;
  for (const MergedTensor& tensor : merge.tensors())
    cover_of_tensor_.push_back(
        numbers.try_emplace(tensor.source.id(), numbers.size()).first->second);
  covers_ = static_cast<int>(numbers.size());
}

v1::SharePlan ShareDescriber::Describe(int writer, std::span<const FileStretch> stretches) const {
  v1::SharePlan plan;
  std::vector<int> rule_of_cover(covers_, -1);
  std::vector<Need> needs;  // by rule
  std::vector<const MergedTensor*> tensors;
  const Placement* last = nullptr;
  for (int last_file = -1; const auto& [number, range] : stretches) {
    const PlannedFile& file = files_.files[number];
    if (std::exchange(last_file, number) != number) {
      plan.add_file_sizes(file.size);
      plan.mutable_paths()->append(file.path).push_back('\0');
      plan.add_header_sizes(std::ssize(file.header));
    }
    plan.add_stretch_files(plan.header_sizes_size() - 1);
    plan.add_stretch_begins(range.begin);
    plan.add_stretch_sizes(range.size());
    if (range.begin < std::ssize(file.header))
      plan.mutable_headers()->append(file.header, range.begin, range.size());

    auto at = std::ranges::upper_bound(file.placements, range.begin, {}, &Placement::offset);
    if (at != file.placements.begin()) --at;
    for (; at != file.placements.end() && at->offset < range.end; ++at) {
      const MergedTensor& tensor = merge_.tensors()[at->tensor];
      const ByteRange in_tensor{std::max<int64_t>(range.begin - at->offset, 0),
                                std::min(range.end - at->offset, tensor.grid.bytes)};
      if (in_tensor.empty()) continue;
      int& rule = rule_of_cover[cover_of_tensor_[at->tensor]];
      if (rule < 0) {
        rule = static_cast<int>(needs.size());
        needs.push_back({&tensor});
      }
      Include(needs[rule].ranges, in_tensor);
      if (std::exchange(last, &*at) == &*at) continue;
      plan.add_tensor_files(plan.header_sizes_size() - 1);
      plan.add_tensor_placements(static_cast<int>(at - file.placements.begin()));
      plan.add_tensor_offsets(at->offset);
      plan.add_tensor_rules(rule);
      tensors.push_back(&tensor);
    }
  }
  for (int rule = 0; Need& need : needs) DescribeRule(writer, rule++, need, *plan.add_rules());
  for (int i = 0; const MergedTensor* tensor : tensors) {
    for (const int slot : needs[plan.tensor_rules(i++)].slots)
      plan.add_fragments(tensor->fragments[slot]);
  }
  return plan;
}

void ShareDescriber::DescribeRule(int writer, int position, Need& need,
                                  v1::SharePlan::Rule& rule) const {
  const MergedTensor& tensor = *need.example;
  rule.mutable_shape()->Assign(tensor.grid.shape.begin(), tensor.grid.shape.end());
  rule.set_unit(tensor.grid.unit);
  absl::flat_hash_map<int, int> slots;
  for (const size_t number : RegionsIn(tensor.source, std::move(need.ranges))) {
    const Region& region = tensor.source.regions()[number];
    rule.mutable_boxes()->Add(region.box.offset.begin(), region.box.offset.end());
    rule.mutable_boxes()->Add(region.box.size.begin(), region.box.size.end());
    const auto holders =
        ChooseHolders(region, hosts_.ranks[hosts_.of_writer[writer]], writer + position + number);
    rule.add_holder_counts(static_cast<int>(holders.size()));
    for (const Holder& holder : holders) {
      const auto [slot, is_new] = slots.try_emplace(holder.slot, slots.size());
      if (is_new) need.slots.push_back(holder.slot);
      rule.add_ranks(holder.rank);
      rule.add_slots(slot->second);
    }
  }
  rule.set_slot_count(static_cast<int>(slots.size()));
}

}  // namespace tiepoint
