#include "store/format/block_checksums.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/parallel.h"
#include "base/status_macros.h"
#include "shard/geometry/checksum.h"

namespace tiepoint {
namespace {

constexpr int64_t kPageBytes = 4096;
constexpr int64_t kBlocksInPage = kPageBytes / sizeof(uint64_t);
// The size of the file for a checkpoint of 8 GiB. One read of this much is quicker than several
// smaller ones.
constexpr int64_t kLargestReadWhole = 256 << 10;

}  // namespace

std::vector<uint64_t> BlockChecksums::PageChecksumsOf(std::string_view contents) {
  std::vector<uint64_t> checksums;
  if (std::ssize(contents) <= kLargestReadWhole) return checksums;
  for (size_t at = 0; at < contents.size(); at += kPageBytes) {
    checksums.push_back(Checksum(contents.substr(at, kPageBytes)));
  }
  return checksums;
}

BlockChecksums::BlockChecksums(std::string_view contents) : bytes_(std::ssize(contents)) {
  for (size_t at = 0; at < contents.size(); at += kPageBytes) {
    pages_.emplace_back(contents.substr(at, kPageBytes));
  }
}

std::unique_ptr<BlockChecksums> BlockChecksums::Paged(std::span<const uint64_t> page_checksums,
                                                      int64_t blocks) {
  if (std::ssize(page_checksums) != (blocks + kBlocksInPage - 1) / kBlocksInPage) return nullptr;
  std::unique_ptr<BlockChecksums> paged(new BlockChecksums);
  paged->bytes_ = blocks * static_cast<int64_t>(sizeof(uint64_t));
  paged->page_checksums_.assign(page_checksums.begin(), page_checksums.end());
  const absl::MutexLock lock(paged->mutex_);
  paged->pages_.resize(page_checksums.size());
  return paged;
}

absl::StatusOr<bool> BlockChecksums::Fetch(std::span<const ByteRange> blocks, Opener open) {
  constexpr int kReadsAtOnce = 8;
  std::set<int64_t> missing;
  {
    const absl::ReaderMutexLock lock(mutex_);
    for (const auto& [begin, end] : blocks) {
      for (int64_t page = begin / kBlocksInPage; begin < end && page * kBlocksInPage < end;
           ++page) {
        if (pages_[page].empty()) missing.insert(page);
      }
    }
  }
  if (missing.empty()) return true;
  std::vector<ByteRange> reads;
  for (const int64_t page : missing) {
    const int64_t begin = page * kPageBytes;
    if (reads.empty() || reads.back().end != begin) reads.push_back({begin});
    reads.back().end = std::min(begin + kPageBytes, bytes_);
  }
  TP_ASSIGN_OR_RETURN(const auto file, open());
  std::atomic<bool> intact = true;
  TP_RETURN_IF_ERROR(ParallelFor(reads.size(), kReadsAtOnce, [&](size_t i, int) -> absl::Status {
    std::string bytes(reads[i].size(), '\0');
    TP_RETURN_IF_ERROR(file->ReadAt(reads[i].begin, std::as_writable_bytes(std::span(bytes))));
    const absl::MutexLock lock(mutex_);
    for (int64_t at = 0; at < std::ssize(bytes); at += kPageBytes) {
      const int64_t page = (reads[i].begin + at) / kPageBytes;
      const std::string_view contents = std::string_view(bytes).substr(at, kPageBytes);
      if (Checksum(contents) == page_checksums_[page]) {
        pages_[page] = contents;
      } else {
        intact = false;
      }
    }
    return absl::OkStatus();
  }));
  return intact.load();
}

uint64_t BlockChecksums::Of(int64_t block) const {
  uint64_t checksum = 0;
  const absl::ReaderMutexLock lock(mutex_);
  std::memcpy(&checksum, &pages_[block / kBlocksInPage][block % kBlocksInPage * sizeof(checksum)],
              sizeof(checksum));
  return checksum;
}

}  // namespace tiepoint
