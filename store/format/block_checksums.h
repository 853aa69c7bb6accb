#ifndef TIEPOINT_STORE_FORMAT_BLOCK_CHECKSUMS_H_
#define TIEPOINT_STORE_FORMAT_BLOCK_CHECKSUMS_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "shard/geometry/runs.h"
#include "store/storage.h"

namespace tiepoint {

// The contents of state/blocks.bin. A large one is read page by page, as its blocks are wanted.
// Threads may share it.
class BlockChecksums {
 public:
  // What the tensor table is to record for these contents. Nothing, if they are small.
  static std::vector<uint64_t> PageChecksumsOf(std::string_view contents);

  // From contents that have been checked.
  explicit BlockChecksums(std::string_view contents);
  // From the table's record. Null if that is not one for `blocks` blocks.
  static std::unique_ptr<BlockChecksums> Paged(std::span<const uint64_t> page_checksums,
                                               int64_t blocks);

  using Opener = absl::FunctionRef<absl::StatusOr<std::unique_ptr<ReadableFile>>()>;
  // Reads what is missing for these ranges of block numbers. False if a page fails its checksum.
  absl::StatusOr<bool> Fetch(std::span<const ByteRange> blocks, Opener open);

  // The block must have been fetched.
  uint64_t Of(int64_t block) const;

 private:
  BlockChecksums() = default;

  int64_t bytes_ = 0;
  std::vector<uint64_t> page_checksums_;
  mutable absl::Mutex mutex_;
  std::vector<std::string> pages_ ABSL_GUARDED_BY(mutex_);  // empty until fetched
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FORMAT_BLOCK_CHECKSUMS_H_
