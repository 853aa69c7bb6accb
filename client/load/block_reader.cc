#include "client/load/block_reader.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "base/parallel.h"
#include "base/status_macros.h"
#include "shard/geometry/device_memory.h"
#include "shard/geometry/slice_copy.h"

namespace tiepoint {
namespace {

// Files are opened before they are read, so that pruning cannot take them away in mid-load. This
// many at a time stay well within the usual limit on descriptors.
constexpr size_t kOpenAtOnce = 128;

absl::Status Scatter(const PlannedRead& read, const std::byte* bytes, SliceCopier& copier,
                     std::atomic<int64_t>& done) {
  for (const Want* want : read.wants) {
    const ByteRange in_tensor{read.range.begin - want->tensor_offset,
                              read.range.end - want->tensor_offset};
    TP_RETURN_IF_ERROR(copier.Import(*want->fragment, in_tensor, bytes));
    done += want->fragment->in_tensor.Packed(in_tensor).size();
  }
  return absl::OkStatus();
}

}  // namespace

// With fewer bytes under way, a disk that answers in batches is idle while a batch is checked and
// copied. With more, the buffers take longer to get their pages.
ReadPace ReadPace::Direct() { return {Caching::kDirect, 12, 2 << 20}; }

// Copying out of the page cache is bound by the cores, which the other ranks need too, and is
// quickest in steps that stay in a core's own cache.
ReadPace ReadPace::Cached() {
  const int cores = static_cast<int>(std::thread::hardware_concurrency());
  return {Caching::kCached, std::clamp(cores / 2, 1, 4), 512 << 10};
}

// Each request to an object store waits long for its first byte.
ReadPace ReadPace::Objects() { return {Caching::kDirect, 8, 8 << 20}; }

// A device takes the bytes straight from the buffer that they were read into, if that is pinned.
absl::StatusOr<std::span<std::byte>> ReadBuffersFor(std::span<const Want> wants, int64_t size,
                                                    Mapping& own) {
  for (const Want& want : wants) {
    if (DeviceMemory* device = DeviceMemory::Of(want.fragment->view.memory)) {
      return device->Pinned(size);
    }
  }
  TP_ASSIGN_OR_RETURN(own, Mapping::Create(size));
  return own.bytes();
}

BlockReader::BlockReader(const StoredCheckpoint& stored, std::span<const Want> wants, ReadPace pace)
    : stored_(stored),
      wants_(wants),
      pace_(pace),
      chunk_size_(std::max<int64_t>(pace.read_size / stored.manifest().block_size(), 1) *
                  stored.manifest().block_size()) {
  const auto chunk_of = [&](const PlannedRead& read) {
    return std::pair(read.file, read.range.begin / chunk_size_);
  };
  for (PlannedRead& read : PlanReads(wants, stored.manifest().block_size(), chunk_size_)) {
    read.range.end = std::min(read.range.end, stored.manifest().files(read.file).size());
    if (by_chunk_.empty() || chunk_of(by_chunk_.back().front()) != chunk_of(read))
      by_chunk_.emplace_back();
    by_chunk_.back().push_back(std::move(read));
  }
}

ChunkNeeds BlockReader::Needs() const {
  ChunkNeeds needs{.size = chunk_size_};
  std::vector<int64_t> firsts;
  for (const v1::StoredFile& file : stored_.manifest().files()) {
    firsts.push_back(needs.count);
    if (file.has_blocks()) needs.count += (file.size() + chunk_size_ - 1) / chunk_size_;
  }
  for (const std::vector<PlannedRead>& reads : by_chunk_) {
    const int64_t number = reads.front().range.begin / chunk_size_;
    const int64_t base = number * chunk_size_;
    needs.needs.push_back({firsts[reads.front().file] + number,
                           {reads.front().range.begin - base, reads.back().range.end - base}});
  }
  return needs;
}

absl::Status BlockReader::Read(ReadRing* ring, std::atomic<int64_t>& done,
                               const std::function<absl::Status()>& poll) const {
  if (by_chunk_.empty()) return absl::OkStatus();
  std::vector<std::pair<int, ByteRange>> ranges;
  for (const std::vector<PlannedRead>& reads : by_chunk_) {
    for (const PlannedRead& read : reads) ranges.emplace_back(read.file, read.range);
  }
  TP_RETURN_IF_ERROR(stored_.FetchChecksums(ranges));
  Mapping own_buffers;
  TP_ASSIGN_OR_RETURN(const auto buffers,
                      ReadBuffersFor(wants_, pace_.workers * chunk_size_, own_buffers));
  const bool is_pinned = own_buffers.bytes().empty();
  std::vector<SliceCopier> copiers(pace_.workers);

  for (size_t first = 0, end = 0; first < by_chunk_.size(); first = end) {
    std::map<int, std::unique_ptr<ReadableFile>> open;
    for (; end < by_chunk_.size() && open.size() < kOpenAtOnce; ++end) {
      const int file = by_chunk_[end].front().file;
      if (open[file] == nullptr) {
        TP_ASSIGN_OR_RETURN(open[file], stored_.OpenFile(file, pace_.caching));
      }
    }
    const auto read_chunk = [&](size_t index, int worker) -> absl::Status {
      const std::vector<PlannedRead>& reads = by_chunk_[first + index];
      const int file = reads.front().file;
      const int64_t base = reads.front().range.begin / chunk_size_ * chunk_size_;
      const auto read = [&](ByteRange in_chunk, std::span<std::byte> out) {
        return stored_.ReadBlocks(file, *open.at(file), base + in_chunk.begin, out);
      };
      const auto use = [&](std::span<const std::byte> chunk) -> absl::Status {
        for (const PlannedRead& one : reads) {
          const ByteRange in_chunk{one.range.begin - base, one.range.end - base};
          const auto buffer = buffers.subspan(worker * chunk_size_, in_chunk.size());
          const std::byte* bytes = buffer.data();
          if (chunk.empty()) {
            TP_RETURN_IF_ERROR(read(in_chunk, buffer));
          } else if (is_pinned) {
            std::ranges::copy(chunk.subspan(in_chunk.begin, in_chunk.size()), buffer.begin());
          } else {
            bytes = &chunk[in_chunk.begin];
          }
          TP_RETURN_IF_ERROR(Scatter(one, bytes, copiers[worker], done));
        }
        return absl::OkStatus();
      };
      return ring == nullptr ? use({}) : ring->Use(first + index, read, use);
    };
    TP_RETURN_IF_ERROR(ParallelFor(end - first, pace_.workers, read_chunk, poll));
  }
  return absl::OkStatus();
}

}  // namespace tiepoint
