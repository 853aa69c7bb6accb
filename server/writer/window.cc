#include "server/writer/window.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "shard/geometry/checksum.h"
#include "shard/geometry/geometry.h"
#include "shard/geometry/slice_copy.h"

namespace tiepoint {

absl::StatusOr<Window> Window::Of(const v1::WindowPlan& plan, std::span<std::byte> buffer,
                                  int64_t pool_offset) {
  const auto unfit = [] { return absl::InvalidArgumentError("the plan of a window is malformed"); };
  Window window(plan);
  int64_t size = std::ssize(plan.header());
  if (plan.offset() < 0 || size > std::ssize(buffer)) return unfit();
  plan.header().copy(reinterpret_cast<char*>(buffer.data()), size);

  for (const v1::WindowPlan::Segment& segment : plan.segments()) {
    const Shape shape(segment.shape().begin(), segment.shape().end());
    const ByteRange in_tensor{segment.begin(), segment.end()};
    if (in_tensor.begin < 0 || in_tensor.empty() || in_tensor.size() > std::ssize(buffer) - size ||
        !CheckSize(shape).ok() || segment.unit() < 1 || segment.unit() > 8 ||
        segment.fragments_size() != segment.ranks_size() ||
        segment.boxes_size() != 2 * std::ssize(shape) * segment.ranks_size()) {
      return unfit();
    }
    const int64_t* numbers = segment.boxes().data();
    for (int i = 0; i < segment.ranks_size(); ++i, numbers += 2 * shape.size()) {
      const int64_t* sizes = numbers + shape.size();
      const Box box{{numbers, sizes}, {sizes, sizes + shape.size()}};
      if (!Contains(shape, box) || Volume(box.size) == 0) return unfit();
      v1::Ask& ask = window.asks_[segment.ranks(i)];
      ask.set_window(plan.number());
      v1::Slice& slice = *ask.add_slices();
      slice.set_fragment(segment.fragments(i));
      slice.set_begin(in_tensor.begin);
      slice.set_end(in_tensor.end);
      slice.set_pool_offset(pool_offset + size);
      window.slices_[segment.ranks(i)].push_back(
          {window.segments_.size(), Runs::InTensor(box, shape, segment.unit())});
    }
    window.segments_.push_back({in_tensor, size});
    size += in_tensor.size();
  }
  window.bytes_ = buffer.first(size);
  return window;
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
      ScatterPacked(slices[i].runs, left.begin, std::as_bytes(std::span(chunk)),
                    &bytes_[segment.in_window], segment.in_tensor.begin);
      left.begin += std::ssize(chunk);
      absl::Cord::Advance(&cursor, chunk.size());
    }
  }
  return absl::OkStatus();
}

absl::Status Window::Check(int64_t block_size, v1::Written& written) const {
  // Each byte is read once: stretches are cut where a block or a tensor ends, and joined both ways.
  int64_t offset = 0;
  const auto take = [&](int64_t size) {
    uint64_t whole = 0;
    for (const int64_t end = offset + size; offset < end;) {
      const int64_t in_block = (plan_->offset() + offset) % block_size;
      if (in_block == 0 || offset == 0) written.add_blocks(0);
      const int64_t length = std::min(end - offset, block_size - in_block);
      const uint64_t checksum = Checksum(bytes().subspan(offset, length));
      uint64_t& block = *written.mutable_blocks()->rbegin();
      block = JoinChecksums(block, checksum, length);
      whole = JoinChecksums(whole, checksum, length);
      offset += length;
    }
    return whole;
  };

  if (take(std::ssize(plan_->header())) != Checksum(plan_->header())) {
    return absl::DataLossError("the header of a file was overwritten in memory");
  }
  for (int i = 0; i < plan_->segments_size(); ++i) {
    const int64_t size = segments_[i].in_tensor.size();
    written.add_segments(take(size));
    if (DigestOfChecksum(written.segments(i), size) == segments_[i].digest) continue;
    const v1::WindowPlan::Segment& planned = plan_->segments(i);
    const std::set<int> ranks(planned.ranks().begin(), planned.ranks().end());
    return absl::DataLossError(absl::StrCat(
        "the bytes of ", planned.tensor(), " from ", FormatRanks({ranks.begin(), ranks.end()}),
        " do not match their checksum; they were changed during the save or damaged on the way"));
  }
  return absl::OkStatus();
}

}  // namespace tiepoint
