#include "server/writer/window.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "shard/geometry/checksum.h"
#include "shard/geometry/slice_copy.h"

namespace tiepoint {

Window::Window(const ShareWindows& share, const WindowPlan& plan, std::span<std::byte> buffer,
               int64_t pool_offset)
    : share_(share), plan_(plan), bytes_(buffer.first(plan.range.size())) {
  int64_t size = plan.header.size();
  share.HeaderOf(plan).copy(reinterpret_cast<char*>(buffer.data()), size);
  segments_.reserve(plan.end_tensor - plan.first_tensor);
  for (int tensor = plan.first_tensor; tensor < plan.end_tensor; ++tensor) {
    const Segment& segment = segments_.emplace_back(share.SegmentOf(plan, tensor), size);
    share.ForEachSlice(plan, segment, [&](int rank, int fragment, const Runs& runs) {
      v1::Ask& ask = asks_[rank];
      ask.set_window(plan.number);
      ask.add_fragments(fragment);
      ask.add_begins(segment.in_tensor.begin);
      ask.add_ends(segment.in_tensor.end);
      ask.add_pool_offsets(pool_offset + size);
      slices_[rank].push_back({segments_.size() - 1, &runs});
    });
    size += segment.in_tensor.size();
  }
}

absl::Status Window::Accept(int rank, const v1::Answer& answer) {
  const std::vector<Slice>& slices = slices_.at(rank);
  const absl::Cord& payload = answer.payload();
  int64_t expected = 0;
  for (const Slice& slice : slices) {
    expected += slice.runs->Packed(segments_[slice.segment].in_tensor).size();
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
    for (ByteRange left = slices[i].runs->Packed(segment.in_tensor); !left.empty();) {
      const std::string_view chunk = absl::Cord::ChunkRemaining(cursor).substr(0, left.size());
      ScatterPacked(*slices[i].runs, left.begin, std::as_bytes(std::span(chunk)),
                    &bytes_[segment.in_window], segment.in_tensor.begin);
      left.begin += std::ssize(chunk);
      absl::Cord::Advance(&cursor, chunk.size());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Written> Window::Check(
    const v1::Share& share, std::optional<v1::EnlistRequest::Garbled>& garbled) const {
  v1::Written written;
  written.add_files(plan_.file);
  written.add_begins(plan_.range.begin);
  written.add_sizes(plan_.range.size());
  written.add_tensor_counts(static_cast<int>(segments_.size()));
  // Each byte is read once: stretches are cut where a block or a tensor ends, and joined both ways.
  int64_t offset = 0;
  const auto take = [&](int64_t size) {
    uint64_t whole = 0;
    for (const int64_t end = offset + size; offset < end;) {
      const int64_t in_block = (plan_.range.begin + offset) % share.block_size();
      if (in_block == 0 || offset == 0) written.add_blocks(0);
      const int64_t length = std::min(end - offset, share.block_size() - in_block);
      const uint64_t checksum = Checksum(bytes().subspan(offset, length));
      uint64_t& block = *written.mutable_blocks()->rbegin();
      block = JoinChecksums(block, checksum, length);
      whole = JoinChecksums(whole, checksum, length);
      offset += length;
    }
    return whole;
  };

  if (take(plan_.header.size()) != Checksum(share_.HeaderOf(plan_))) {
    return absl::DataLossError("the header of a file was overwritten in memory");
  }
  for (const Segment& segment : segments_) {
    const uint64_t checksum = take(segment.in_tensor.size());
    written.add_placements(segment.placement);
    written.add_tensors(JoinChecksums(checksum, 0, segment.tensor_bytes - segment.in_tensor.end));
    if (DigestOfChecksum(checksum, segment.in_tensor.size()) == segment.digest) continue;
    garbled.emplace().set_file(plan_.file);
    garbled->set_placement(segment.placement);
    share_.ForEachSlice(plan_, segment,
                        [&](int rank, int, const Runs&) { garbled->add_ranks(rank); });
    return absl::DataLossError("the bytes of a tensor do not match their checksum");
  }
  if (written.blocks().empty()) return written;
  const int64_t rest_of_block =
      (share.block_size() - (plan_.range.end % share.block_size())) % share.block_size();
  uint64_t& last = *written.mutable_blocks()->rbegin();
  last = JoinChecksums(last, 0,
                       std::min(rest_of_block, share_.files()[plan_.file].size - plan_.range.end));
  return written;
}

}  // namespace tiepoint
