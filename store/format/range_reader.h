#ifndef TIEPOINT_STORE_FORMAT_RANGE_READER_H_
#define TIEPOINT_STORE_FORMAT_RANGE_READER_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "store/format/stored_checkpoint.h"

namespace tiepoint {

// Reads any ranges of a checkpoint's tensor files, checked and past the page cache. It suits a
// caller that goes through the files more or less in order. Threads may share it.
class RangeReader {
 public:
  // `stored` must outlive it.
  explicit RangeReader(const StoredCheckpoint& stored) : stored_(stored) {}

  // The size of a buffer that is enough for any range of this length.
  int64_t BufferSizeFor(int64_t length) const { return length + (2 * block_size()); }

  // Returns the bytes, which lie somewhere in the page-aligned `buffer`.
  absl::StatusOr<std::span<const std::byte>> Read(int file, ByteRange range,
                                                  std::span<std::byte> buffer);

 private:
  struct OpenFile {
    int file = 0;
    std::shared_ptr<const ReadableFile> source;
  };
  struct Block {
    int file = 0;
    int64_t offset = 0;
    std::vector<std::byte> bytes;
  };

  int64_t block_size() const { return stored_.manifest().block_size(); }
  absl::StatusOr<std::shared_ptr<const ReadableFile>> Open(int file);

  const StoredCheckpoint& stored_;
  absl::Mutex files_mutex_;
  std::list<OpenFile> files_ ABSL_GUARDED_BY(files_mutex_);  // the last opened first
  // Many small tensors share a block, which is read once for all of them.
  absl::Mutex blocks_mutex_ ABSL_ACQUIRED_BEFORE(files_mutex_);
  std::list<Block> blocks_ ABSL_GUARDED_BY(blocks_mutex_);  // the last read first
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FORMAT_RANGE_READER_H_
