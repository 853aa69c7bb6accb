#include "server/window.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "shard/checksum.h"
#include "shard/slice_copy.h"
#include "shard/text.h"

namespace tiepoint {

std::vector<WindowPlace> CutIntoWindows(const FilePlan& files, int64_t window_size) {
  std::vector<WindowPlace> places;
  for (int file = 0; file < std::ssize(files.files); ++file) {
    const int64_t size = files.files[file].size;
    for (int64_t begin = 0; begin < size || begin == 0; begin += window_size) {
      places.push_back({file, {begin, std::min(begin + window_size, size)}});
    }
  }
  return places;
}

Window::Window(const SavePlan& plan, int64_t number, WindowPlace place, std::byte* buffer,
               int64_t pool_offset)
    : plan_(plan), file_(plan.files.files[place.file]), place_(place), buffer_(buffer) {
  const ByteRange range = place.range;
  if (range.begin < std::ssize(file_.header)) {
    file_.header.copy(reinterpret_cast<char*>(buffer), range.size(), range.begin);
  }
  const auto& placements = file_.placements;
  size_t p = std::ranges::upper_bound(placements, range.begin, {}, &Placement::offset) -
             placements.begin();
  for (p -= p > 0 ? 1 : 0; p < placements.size() && placements[p].offset < range.end; ++p) {
    const int64_t offset = placements[p].offset;
    const MergedTensor& tensor = plan.merge.tensors()[placements[p].tensor];
    const ByteRange in_tensor{std::max<int64_t>(range.begin - offset, 0),
                              std::min(range.end - offset, tensor.grid.bytes)};
    if (in_tensor.empty()) continue;
    const int64_t in_window = offset + in_tensor.begin - range.begin;
    tensor.source.ForEachIn(tensor.grid, in_tensor, [&](size_t region, const Runs& runs) {
      const auto& holders = tensor.source.regions()[region].holders;
      const Holder& holder = holders[(number + region) % holders.size()];
      v1::Ask& ask = asks_[holder.rank];
      ask.set_window(number);
      v1::Slice& slice = *ask.add_slices();
      slice.set_fragment(holder.fragment);
      slice.set_begin(in_tensor.begin);
      slice.set_end(in_tensor.end);
      slice.set_pool_offset(pool_offset + in_window);
      slices_[holder.rank].push_back({segments_.size(), runs});
    });
    segments_.push_back({p, in_tensor, in_window});
  }
}

absl::Status Window::Accept(int rank, const v1::Answer& answer) {
  const std::vector<Slice>& slices = slices_.at(rank);
  const absl::Cord& payload = answer.payload();
  int64_t expected = 0;
  for (const Slice& slice : slices) {
    expected += slice.runs.Packed(segments_[slice.segment].in_tensor).size();
  }
  if (answer.digests_size() != std::ssize(slices) ||
      (!payload.empty() && std::ssize(payload) != expected)) {
    return absl::InvalidArgumentError(absl::StrCat("rank ", rank, " did not send what was asked"));
  }
  absl::Cord::CharIterator cursor = payload.char_begin();
  for (int i = 0; i < answer.digests_size(); ++i) {
    Segment& segment = segments_[slices[i].segment];
    segment.digest ^= answer.digests(i);
    if (payload.empty()) continue;
    for (ByteRange left = slices[i].runs.Packed(segment.in_tensor); !left.empty();) {
      const std::string_view chunk = absl::Cord::ChunkRemaining(cursor).substr(0, left.size());
      SpreadPacked(slices[i].runs, left.begin, std::as_bytes(std::span(chunk)),
                   buffer_ + segment.in_window, segment.in_tensor.begin);
      left.begin += std::ssize(chunk);
      absl::Cord::Advance(&cursor, chunk.size());
    }
  }
  return absl::OkStatus();
}

absl::Status Window::Check(int64_t block_size, std::span<uint64_t> blocks,
                           std::vector<SegmentChecksum>& segments) const {
  // Each byte is read once: stretches are cut where a block or a tensor ends, and joined both ways.
  int64_t offset = place_.range.begin;
  const auto take = [&](std::span<const std::byte> rest) {
    uint64_t whole = 0;
    while (!rest.empty()) {
      const int64_t length = std::min(std::ssize(rest), block_size - (offset % block_size));
      const uint64_t checksum = Checksum(rest.first(length));
      uint64_t& block = blocks[offset / block_size];
      block = JoinChecksums(block, checksum, length);
      whole = JoinChecksums(whole, checksum, length);
      offset += length;
      rest = rest.subspan(length);
    }
    return whole;
  };
  if (offset < std::ssize(file_.header)) {
    const std::string_view header = std::string_view(file_.header).substr(offset, bytes().size());
    if (take(bytes().first(header.size())) != Checksum(header)) {
      return absl::DataLossError(
          absl::StrCat("the header of ", Quote(file_.path), " was overwritten in memory"));
    }
  }
  for (size_t i = 0; i < segments_.size(); ++i) {
    const Segment& segment = segments_[i];
    const int64_t size = segment.in_tensor.size();
    const uint64_t checksum = take(bytes().subspan(segment.in_window, size));
    if (DigestOfChecksum(checksum, size) != segment.digest) return Corrupted(i);
    segments.push_back({segment.placement, size, checksum});
  }
  return absl::OkStatus();
}

absl::Status Window::Corrupted(size_t segment) const {
  std::vector<int> ranks;
  for (const auto& [rank, slices] : slices_) {
    if (std::ranges::count(slices, segment, &Slice::segment) > 0) ranks.push_back(rank);
  }
  const Placement& placement = file_.placements[segments_[segment].placement];
  const MergedTensor& tensor = plan_.merge.tensors()[placement.tensor];
  return absl::DataLossError(absl::StrCat(
      "the bytes of ", DescribeTensor(tensor.part, tensor.names[placement.name].name), " from ",
      FormatRanks(ranks),
      " do not match their checksum; they were changed during the save or damaged on the way"));
}

}  // namespace tiepoint
