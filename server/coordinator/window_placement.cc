#include "server/coordinator/window_placement.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace tiepoint {
namespace {

// Numbers the sets of writers among which some bytes may be dealt out.
class WriterSets {
 public:
  static constexpr int kAll = 0;

  explicit WriterSets(const Hosts& hosts) : hosts_(hosts) {
    std::vector<int> all(hosts.of_writer.size());
    std::iota(all.begin(), all.end(), 0);
    for (const int writer : all) {
      if (hosts.ranks[hosts.of_writer[writer]].empty()) without_ranks_.push_back(writer);
    }
    Number(std::move(all));
    for (const std::vector<int>& writers : hosts.writers) of_host_.push_back(Number(writers));
  }

  int count() const { return static_cast<int>(sets_.size()); }
  const std::vector<int>& operator[](int set) const { return sets_[set]; }

  // The writers on the holders' hosts. A holder that has none may as well feed a writer that has
  // no ranks.
  int Near(const Region& region) {
    if (region.holders.size() == 1) return of_host_[hosts_.of_rank[region.holders[0].rank]];
    std::vector<int> writers;
    bool some_have_none = false;
    for (int last = -1; const Holder& holder : region.holders) {
      const int host = hosts_.of_rank[holder.rank];
      if (std::exchange(last, host) == host) continue;
      writers.insert(writers.end(), hosts_.writers[host].begin(), hosts_.writers[host].end());
      some_have_none = some_have_none || hosts_.writers[host].empty();
    }
    if (some_have_none) writers.insert(writers.end(), without_ranks_.begin(), without_ranks_.end());
    return Number(std::move(writers));
  }

  // Takes (set, bytes) pairs, and sorts them. The set that has more than `share` of the bytes, or
  // else the union.
  int Choose(std::span<std::pair<int, int64_t>> parts, double share) {
    if (parts.size() == 1) return parts[0].first;
    std::ranges::sort(parts);
    int64_t total = 0;
    for (const auto& [set, bytes] : parts) total += bytes;
    distinct_.clear();
    for (size_t i = 0; i < parts.size();) {
      const int set = parts[i].first;
      int64_t bytes = 0;
      for (; i < parts.size() && parts[i].first == set; ++i) bytes += parts[i].second;
      if (static_cast<double>(bytes) > share * static_cast<double>(total)) return set;
      distinct_.push_back(set);
    }
    const auto [entry, is_new] = unions_.try_emplace(distinct_);
    if (!is_new) return entry->second;
    std::vector<int> writers;
    for (const int set : distinct_)
      writers.insert(writers.end(), sets_[set].begin(), sets_[set].end());
    return entry->second = Number(std::move(writers));
  }

 private:
  int Number(std::vector<int> writers) {
    if (writers.empty()) return kAll;
    std::ranges::sort(writers);
    writers.erase(std::ranges::unique(writers).begin(), writers.end());
    const auto [entry, is_new] = numbers_.try_emplace(writers, count());
    if (is_new) sets_.push_back(std::move(writers));
    return entry->second;
  }

  const Hosts& hosts_;
  std::vector<int> without_ranks_;
  std::vector<int> of_host_;
  std::vector<std::vector<int>> sets_;
  absl::flat_hash_map<std::vector<int>, int> numbers_;
  absl::flat_hash_map<std::vector<int>, int> unions_;  // by the sets that they are of
  std::vector<int> distinct_;                          // kept for its memory
};

// Bytes that are best written by one of a set of writers.
struct Stretch {
  ByteRange range;
  int set = 0;
};

// Joins it to the last stretch where it can.
void Append(std::vector<Stretch>& stretches, Stretch next) {
  if (!stretches.empty() && stretches.back().set == next.set) {
    stretches.back().range.end = next.range.end;
  } else {
    stretches.push_back(next);
  }
}

// Regions that are interleaved more finely than `shortest`, as columns are, make one stretch
// together.
std::vector<Stretch> StretchesOf(const Cover& cover, int64_t shortest, WriterSets& sets) {
  // A host with just over half of the columns should not write all of them.
  constexpr double kClearlyMost = 0.75;
  struct Slab {
    ByteRange extent;
    int64_t bytes;
    int set;
  };
  std::vector<Slab> slabs;
  for (size_t number = 0; const Region& region : cover.regions()) {
    const Runs& runs = cover.RunsOf(number++);
    int64_t bytes = runs.bytes();
    for (size_t axis = 0; bytes > runs.run_bytes() && bytes / region.box.size[axis] >= shortest;
         ++axis) {
      bytes /= region.box.size[axis];
    }
    const int set = sets.Near(region);
    for (int64_t at = 0; at < runs.bytes(); at += bytes) {
      slabs.push_back({{runs.AddressOf(at), runs.AddressOf(at + bytes - 1) + 1}, bytes, set});
    }
  }
  std::ranges::sort(slabs, {}, [](const Slab& slab) { return slab.extent.begin; });
  std::vector<Stretch> stretches;
  for (size_t i = 0; i < slabs.size();) {
    ByteRange range = slabs[i].extent;
    std::vector<std::pair<int, int64_t>> parts;
    for (; i < slabs.size() && slabs[i].extent.begin < range.end; ++i) {
      range.end = std::max(range.end, slabs[i].extent.end);
      parts.emplace_back(slabs[i].set, slabs[i].bytes);
    }
    Append(stretches, {range, sets.Choose(parts, kClearlyMost)});
  }
  return stretches;
}

// Moves the stretches' ends to multiples of `step`, and extends the first back over the header.
std::vector<Stretch> Aligned(std::span<const Stretch> exact, int64_t size, int64_t step,
                             WriterSets& sets) {
  if (exact.empty()) return {{{0, size}, WriterSets::kAll}};
  std::vector<Stretch> aligned;
  std::vector<std::pair<int, int64_t>> parts;
  for (int64_t begin = 0; begin < size;) {
    while (exact.front().range.end <= begin) exact = exact.subspan(1);
    const int64_t whole_steps_end = exact.front().range.end / step * step;
    const int64_t end = std::min(std::max(begin + step, whole_steps_end), size);
    parts.clear();
    for (const auto& [range, set] : exact) {
      if (range.begin >= end && !parts.empty()) break;
      parts.emplace_back(set, std::min(range.end, end) - std::max(range.begin, begin));
    }
    Append(aligned, {{begin, end}, sets.Choose(parts, 0.5)});
    begin = end;
  }
  return aligned;
}

// Gives the windows, in consecutive shares, to those of `writers` that have least so far.
void Deal(std::span<PlacedWindow* const> windows, std::vector<int> writers, WindowSizes sizes,
          std::vector<int64_t>& totals) {
  int64_t bytes = 0;
  for (const PlacedWindow* window : windows) bytes += window->range.size();
  // With fewer than two windows each, a further writer costs more than it gains.
  const int64_t most = std::clamp<int64_t>(bytes / (2 * sizes.largest), 1, std::ssize(writers));
  std::ranges::partial_sort(writers, writers.begin() + most, {},
                            [&](int writer) { return std::pair(totals[writer], writer); });
  int64_t count = 0;
  int64_t sum = bytes;
  while (count < most && (count == 0 || totals[writers[count]] < sum / count)) {
    sum += totals[writers[count++]];
  }
  // Rounding is carried on, so that it does not pile up on the last writer.
  int64_t room = 0;
  for (int64_t turn = -1; PlacedWindow* window : windows) {
    const bool may_turn = window->range.begin % sizes.step == 0;
    while (turn < 0 || (may_turn && room <= window->range.size() / 2 && turn + 1 < count)) {
      room += (sum / count) - totals[writers[++turn]];
    }
    window->writer = writers[turn];
    room -= window->range.size();
    totals[window->writer] += window->range.size();
  }
}

}  // namespace

Hosts::Hosts(std::span<const std::string> writer_hosts, std::span<const std::string> rank_hosts) {
  absl::flat_hash_map<std::string_view, int> numbers;
  for (const std::string& host : writer_hosts)
    of_writer.push_back(numbers.emplace(host, numbers.size()).first->second);
  for (const std::string& host : rank_hosts)
    of_rank.push_back(numbers.emplace(host, numbers.size()).first->second);
  writers.resize(numbers.size());
  ranks.resize(numbers.size());
  for (int i = 0; i < std::ssize(of_writer); ++i) writers[of_writer[i]].push_back(i);
  for (int i = 0; i < std::ssize(of_rank); ++i) ranks[of_rank[i]].push_back(i);
}

std::vector<PlacedWindow> PlaceWindows(const MergePlan& merge, const FilePlan& files,
                                       const Hosts& hosts, WindowSizes sizes) {
  // The first writer alone is quickest with a small checkpoint.
  const bool one_writer = hosts.of_writer.size() == 1 || files.bytes < 4 * sizes.largest;
  // Many tiny windows would cost more than sending their bytes.
  const int64_t shortest = std::max(sizes.step, sizes.largest / 8);
  WriterSets sets(hosts);
  absl::flat_hash_map<const void*, std::vector<Stretch>> by_cover;
  std::vector<PlacedWindow> windows;
  std::vector<int> set_of_window;
  for (int file = 0; file < std::ssize(files.files); ++file) {
    std::vector<Stretch> exact;
    for (const Placement& placement : files.files[file].placements) {
      if (one_writer) break;
      const Cover& cover = merge.tensors()[placement.tensor].source;
      const auto [known, is_new] = by_cover.try_emplace(cover.id());
      if (is_new) known->second = StretchesOf(cover, shortest, sets);
      for (const auto& [range, set] : known->second)
        Append(exact, {{placement.offset + range.begin, placement.offset + range.end}, set});
    }
    for (const auto& [range, set] : Aligned(exact, files.files[file].size, sizes.step, sets)) {
      for (int64_t begin = range.begin; begin < range.end || begin == 0; begin += sizes.largest) {
        windows.push_back({file, 0, {begin, std::min(begin + sizes.largest, range.end)}});
        set_of_window.push_back(set);
      }
    }
  }
  if (one_writer) return windows;

  std::vector<std::vector<PlacedWindow*>> by_set(sets.count());
  for (size_t i = 0; i < windows.size(); ++i) by_set[set_of_window[i]].push_back(&windows[i]);
  // The sets with the fewest writers are dealt out first, and the larger ones even out the totals.
  std::vector<int> order(sets.count());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int set) { return std::pair(sets[set].size(), set); });
  std::vector<int64_t> totals(hosts.of_writer.size());
  for (const int set : order) {
    if (!by_set[set].empty()) Deal(by_set[set], sets[set], sizes, totals);
  }
  return windows;
}

}  // namespace tiepoint
