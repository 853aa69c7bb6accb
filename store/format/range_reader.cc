#include "store/format/range_reader.h"

#include <algorithm>
#include <memory>
#include <span>

#include "base/status_macros.h"

namespace tiepoint {
namespace {

constexpr size_t kKeptFiles = 2;
constexpr size_t kKeptBlocks = 8;

}  // namespace

absl::StatusOr<std::shared_ptr<const ReadableFile>> RangeReader::Open(int file) {
  const absl::MutexLock lock(files_mutex_);
  const auto found = std::ranges::find(files_, file, &OpenFile::file);
  if (found != files_.end()) return found->source;
  TP_ASSIGN_OR_RETURN(auto source, stored_.OpenFile(file, Caching::kDirect));
  if (files_.size() == kKeptFiles) files_.pop_back();
  return files_.emplace_front(file, std::move(source)).source;
}

absl::StatusOr<std::span<const std::byte>> RangeReader::Read(int file, ByteRange range,
                                                             std::span<std::byte> buffer) {
  if (range.empty()) return std::span<const std::byte>();
  const int64_t begin = range.begin / block_size() * block_size();
  const int64_t end = std::min((range.end + block_size() - 1) / block_size() * block_size(),
                               stored_.manifest().files(file).size());
  const std::span<std::byte> blocks = buffer.first(end - begin);
  const std::span<std::byte> wanted = blocks.subspan(range.begin - begin, range.size());
  const auto read = [&]() -> absl::Status {
    TP_ASSIGN_OR_RETURN(const auto source, Open(file));
    return stored_.ReadBlocks(file, *source, begin, blocks);
  };
  if (end - begin > block_size()) {
    TP_RETURN_IF_ERROR(read());
    return wanted;
  }

  const absl::MutexLock lock(blocks_mutex_);
  for (const Block& block : blocks_) {
    if (block.file != file || block.offset != begin) continue;
    std::copy_n(block.bytes.begin() + (range.begin - begin), wanted.size(), wanted.begin());
    return wanted;
  }
  TP_RETURN_IF_ERROR(read());
  if (blocks_.size() == kKeptBlocks) blocks_.pop_back();
  blocks_.push_front({file, begin, {blocks.begin(), blocks.end()}});
  return wanted;
}

}  // namespace tiepoint
