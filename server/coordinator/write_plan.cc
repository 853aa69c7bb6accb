#include "server/coordinator/write_plan.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "shard/describe.h"

namespace tiepoint {

WritePlan::WritePlan(std::shared_ptr<const SavePlan> plan, int64_t window_size,
                     std::span<const std::string> writer_hosts,
                     std::span<const std::string> rank_hosts)
    : plan_(std::move(plan)), writers_of_(rank_hosts.size()) {
  absl::flat_hash_map<std::string_view, int> hosts;
  for (const std::string& host : writer_hosts)
    writer_hosts_.push_back(hosts.emplace(host, hosts.size()).first->second);
  for (const std::string& host : rank_hosts)
    rank_hosts_.push_back(hosts.emplace(host, hosts.size()).first->second);

  const FilePlan& files = plan_->files;
  // With fewer than two windows each, a further writer costs more than it gains.
  const int64_t count =
      std::clamp<int64_t>(files.bytes / (2 * window_size), 1, std::ssize(writer_hosts));
  int64_t before = 0;
  for (int file = 0; file < std::ssize(files.files); ++file) {
    const int64_t size = files.files[file].size;
    for (int64_t begin = 0; begin < size || begin == 0; begin += window_size) {
      if (std::ssize(shares_) < count && before >= files.bytes / count * std::ssize(shares_)) {
        shares_.push_back({std::ssize(windows_)});
      }
      windows_.push_back({file, {begin, std::min(begin + window_size, size)}});
      shares_.back().end = std::ssize(windows_);
      before += windows_.back().range.size();
    }
  }

  for (int writer = 0; writer < std::ssize(shares_); ++writer) {
    // File by file, so that a region is visited once however many windows it spans.
    for (int64_t window = shares_[writer].first; window < shares_[writer].end;) {
      FileRange stretch = windows_[window];
      for (; window < shares_[writer].end && windows_[window].file == stretch.file; ++window) {
        stretch.range.end = windows_[window].range.end;
      }
      for (const Segment& segment : SegmentsOf(stretch)) {
        const MergedTensor& tensor =
            plan_->merge.tensors()[files.files[stretch.file].placements[segment.placement].tensor];
        tensor.source.ForEachIn(tensor.grid, segment.in_tensor, [&](size_t region, const Runs&) {
          for (const Holder* holder : Candidates(writer, tensor.source.regions()[region])) {
            std::vector<int>& writers = writers_of_[holder->rank];
            if (writers.empty() || writers.back() != writer) writers.push_back(writer);
          }
        });
      }
    }
  }
}

absl::InlinedVector<const Holder*, 8> WritePlan::Candidates(int writer,
                                                            const Region& region) const {
  const auto is_near = [&](const Holder& holder) {
    return rank_hosts_[holder.rank] == writer_hosts_[writer];
  };
  const bool any_near = std::ranges::any_of(region.holders, is_near);
  absl::InlinedVector<const Holder*, 8> candidates;
  for (const Holder& holder : region.holders) {
    if (!any_near || is_near(holder)) candidates.push_back(&holder);
  }
  return candidates;
}

std::vector<WritePlan::Segment> WritePlan::SegmentsOf(const FileRange& place) const {
  const std::vector<Placement>& placements = plan_->files.files[place.file].placements;
  const ByteRange range = place.range;
  std::vector<Segment> segments;
  size_t p = std::ranges::upper_bound(placements, range.begin, {}, &Placement::offset) -
             placements.begin();
  for (p -= p > 0 ? 1 : 0; p < placements.size() && placements[p].offset < range.end; ++p) {
    const int64_t offset = placements[p].offset;
    const int64_t bytes = plan_->merge.tensors()[placements[p].tensor].grid.bytes;
    const ByteRange in_tensor{std::max<int64_t>(range.begin - offset, 0),
                              std::min(range.end - offset, bytes)};
    if (!in_tensor.empty()) segments.push_back({p, in_tensor});
  }
  return segments;
}

v1::WindowPlan WritePlan::Describe(int writer, int64_t window) const {
  const FileRange& place = windows_[window];
  const PlannedFile& file = plan_->files.files[place.file];
  v1::WindowPlan plan;
  plan.set_number(window);
  plan.set_file(place.file - windows_[shares_[writer].first].file);
  plan.set_offset(place.range.begin);
  if (place.range.begin < std::ssize(file.header)) {
    plan.set_header(file.header.substr(place.range.begin, place.range.size()));
  }
  for (const Segment& segment : SegmentsOf(place)) {
    const Placement& placement = file.placements[segment.placement];
    const MergedTensor& tensor = plan_->merge.tensors()[placement.tensor];
    v1::WindowPlan::Segment& described = *plan.add_segments();
    described.set_tensor(DescribeTensor(tensor.part, tensor.names[placement.name].name));
    described.set_begin(segment.in_tensor.begin);
    described.set_end(segment.in_tensor.end);
    described.mutable_shape()->Assign(tensor.grid.shape.begin(), tensor.grid.shape.end());
    described.set_unit(tensor.grid.unit);
    tensor.source.ForEachIn(tensor.grid, segment.in_tensor, [&](size_t number, const Runs&) {
      const Region& region = tensor.source.regions()[number];
      const auto candidates = Candidates(writer, region);
      const Holder& holder = *candidates[(window + number) % candidates.size()];
      described.add_ranks(holder.rank);
      described.add_fragments(holder.fragment);
      described.mutable_boxes()->Add(region.box.offset.begin(), region.box.offset.end());
      described.mutable_boxes()->Add(region.box.size.begin(), region.box.size.end());
    });
  }
  return plan;
}

}  // namespace tiepoint
