#include "server/writer/share_windows.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/status_macros.h"
#include "shard/geometry/geometry.h"

namespace tiepoint {
namespace {

absl::Status Unfit() { return absl::InvalidArgumentError("the plan of a share is malformed"); }

}  // namespace

absl::StatusOr<ShareWindows> ShareWindows::Of(const v1::Share& share, std::string_view plan,
                                              int64_t window_size) {
  v1::SharePlan parsed;
  if (!parsed.ParseFromString(plan)) return Unfit();
  ShareWindows windows;
  windows.headers_ = std::move(*parsed.mutable_headers());
  TP_RETURN_IF_ERROR(windows.AddFiles(parsed));
  for (const v1::SharePlan::Rule& rule : parsed.rules()) TP_RETURN_IF_ERROR(windows.AddRule(rule));
  TP_RETURN_IF_ERROR(windows.AddTensors(parsed));
  TP_RETURN_IF_ERROR(windows.Cut(share, parsed, window_size));
  windows.TakeRanksInTurn(parsed.first_file());
  return windows;
}

absl::Status ShareWindows::AddFiles(const v1::SharePlan& plan) {
  files_.reserve(plan.file_sizes_size());
  for (std::string_view rest = plan.paths(); const int64_t size : plan.file_sizes()) {
    const size_t end = rest.find('\0');
    if (end == std::string_view::npos) return Unfit();
    files_.push_back({std::string(rest.substr(0, end)), size});
    rest.remove_prefix(end + 1);
  }
  return absl::OkStatus();
}

bool ShareWindows::LiesIn(int file, int64_t begin, int64_t size) const {
  return file >= 0 && file < std::ssize(files_) && begin >= 0 && size >= 0 &&
         begin <= files_[file].size && size <= files_[file].size - begin;
}

absl::Status ShareWindows::AddRule(const v1::SharePlan::Rule& described) {
  Grid grid{{described.shape().begin(), described.shape().end()}, described.unit()};
  const auto axes = std::ssize(grid.shape);
  if (!CheckSize(grid.shape).ok() || grid.unit < 1 || grid.unit > 8 ||
      described.boxes_size() != 2 * axes * described.holder_counts_size() ||
      described.slots_size() != described.ranks_size() || described.slot_count() < 0) {
    return Unfit();
  }
  std::vector<Region> regions;
  const int64_t* numbers = described.boxes().data();
  for (int next = 0; const int count : described.holder_counts()) {
    Region& region = regions.emplace_back(
        Box{{numbers, numbers + axes}, {numbers + axes, numbers + (2 * axes)}});
    numbers += 2 * axes;
    if (!Contains(grid.shape, region.box) || Volume(region.box.size) == 0 || count < 1 ||
        count > described.ranks_size() - next) {
      return Unfit();
    }
    for (const int end = next + count; next < end; ++next) {
      if (described.slots(next) < 0 || described.slots(next) >= described.slot_count())
        return Unfit();
      region.holders.push_back({described.ranks(next), described.slots(next)});
    }
  }
  rules_.push_back({Cover::PartOf(grid, std::move(regions)), Volume(grid.shape) * grid.unit,
                    described.slot_count()});
  return absl::OkStatus();
}

absl::Status ShareWindows::AddTensors(const v1::SharePlan& plan) {
  const int count = plan.tensor_files_size();
  if (plan.tensor_placements_size() != count || plan.tensor_offsets_size() != count ||
      plan.tensor_rules_size() != count) {
    return Unfit();
  }
  fragments_.assign(plan.fragments().begin(), plan.fragments().end());
  tensors_.reserve(count);
  for (int i = 0, first_fragment = 0; i < count; ++i) {
    if (plan.tensor_rules(i) < 0 || plan.tensor_rules(i) >= std::ssize(rules_)) return Unfit();
    const Rule& rule = rules_[plan.tensor_rules(i)];
    const int64_t offset = plan.tensor_offsets(i);
    if (!LiesIn(plan.tensor_files(i), offset, rule.bytes) ||
        rule.slot_count > plan.fragments_size() - first_fragment) {
      return Unfit();
    }
    tensors_.push_back({plan.tensor_files(i),
                        plan.tensor_placements(i),
                        {offset, offset + rule.bytes},
                        plan.tensor_rules(i),
                        first_fragment});
    first_fragment += rule.slot_count;
  }
  return absl::OkStatus();
}

absl::Status ShareWindows::Cut(const v1::Share& share, const v1::SharePlan& plan,
                               int64_t window_size) {
  const int count = plan.stretch_files_size();
  if (plan.stretch_begins_size() != count || plan.stretch_sizes_size() != count ||
      plan.header_sizes_size() != plan.file_sizes_size()) {
    return Unfit();
  }
  WindowPlan next;
  for (int i = 0; i < count; ++i) {
    next.file = plan.stretch_files(i);
    if (!LiesIn(next.file, plan.stretch_begins(i), plan.stretch_sizes(i))) return Unfit();
    const int64_t end = plan.stretch_begins(i) + plan.stretch_sizes(i);
    next.range.end = plan.stretch_begins(i);
    // An empty file has a window too.
    do {
      next.number = std::ssize(windows_);
      next.range = {next.range.end, next.range.end + std::min(window_size, end - next.range.end)};
      const int64_t header_end =
          std::clamp(plan.header_sizes(next.file), next.range.begin, next.range.end);
      next.header = {next.header.end, next.header.end + (header_end - next.range.begin)};
      const auto is_before = [&](int tensor, int64_t ByteRange::* side, int64_t byte) {
        return tensor < std::ssize(tensors_) &&
               std::pair(tensors_[tensor].file, tensors_[tensor].in_file.*side) <
                   std::pair(next.file, byte);
      };
      while (is_before(next.first_tensor, &ByteRange::end, next.range.begin + 1))
        ++next.first_tensor;
      next.end_tensor = next.first_tensor;
      while (is_before(next.end_tensor, &ByteRange::begin, next.range.end)) ++next.end_tensor;
      if (next.header.end > std::ssize(headers_) || next.number >= share.windows()) return Unfit();
      TP_RETURN_IF_ERROR(FindLeadRank(next));
      windows_.push_back(next);
    } while (next.range.end < end);
  }
  return std::ssize(windows_) == share.windows() ? absl::OkStatus() : Unfit();
}

SharedFile ShareWindows::FileOf(const v1::Share& share, const WindowPlan& window) const {
  const auto& [path, size] = files_[window.file];
  return {JoinPath(share.folder(), path), size,
          window.file < share.uploads_size() ? share.uploads(window.file) : ""};
}

ShareWindows::Segment ShareWindows::SegmentOf(const WindowPlan& window, int tensor) const {
  const ByteRange in_file = tensors_[tensor].in_file;
  return {tensor,
          tensors_[tensor].placement,
          {std::max(window.range.begin, in_file.begin) - in_file.begin,
           std::min(window.range.end, in_file.end) - in_file.begin},
          in_file.size()};
}

absl::Status ShareWindows::FindLeadRank(WindowPlan& window) const {
  int64_t filled = window.range.begin + window.header.size();
  int64_t largest = 0;
  for (int tensor = window.first_tensor; tensor < window.end_tensor; ++tensor) {
    const Segment segment = SegmentOf(window, tensor);
    const int64_t offset = tensors_[tensor].in_file.begin;
    if (segment.in_tensor.empty() || filled != offset + segment.in_tensor.begin) return Unfit();
    ForEachSlice(window, segment, [&](int rank, int, const Runs& runs) {
      const int64_t bytes = runs.Packed(segment.in_tensor).size();
      filled += bytes;
      if (bytes > largest) window.lead_rank = rank;
      largest = std::max(largest, bytes);
    });
    if (filled != offset + segment.in_tensor.end) return Unfit();
  }
  return filled == window.range.end ? absl::OkStatus() : Unfit();
}

void ShareWindows::TakeRanksInTurn(int first_file) {
  // A file stays open until its last window, so windows change places within this many files only.
  constexpr int64_t kFilesAtOnce = 32;
  std::ranges::rotate(windows_, std::ranges::find(windows_, first_file, &WindowPlan::file));
  for (auto next = windows_.begin(); next != windows_.end();) {
    // Sort each window by the bytes that its lead rank has given before it.
    absl::flat_hash_map<int, int64_t> given;
    std::vector<std::pair<int64_t, WindowPlan>> order;
    int64_t files = 1;
    for (auto at = next; at != windows_.end(); ++at) {
      if (at != next && at->file != at[-1].file && ++files > kFilesAtOnce) break;
      int64_t& bytes = given[at->lead_rank];
      order.emplace_back(bytes, *at);
      bytes += at->range.size();
    }
    std::ranges::stable_sort(order, {}, &std::pair<int64_t, WindowPlan>::first);
    for (const auto& [bytes, window] : order) *next++ = window;
  }
}

}  // namespace tiepoint
