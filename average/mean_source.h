#ifndef TIEPOINT_AVERAGE_MEAN_SOURCE_H_
#define TIEPOINT_AVERAGE_MEAN_SOURCE_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "average/terms.h"
#include "base/posix.h"
#include "client/save/prefetched_memory.h"
#include "store/format/range_reader.h"
#include "tiepoint/client/checkpoint.h"

namespace tiepoint {

// The tensors of an average, as memory for a save. Each range is worked out when the save asks for
// it. That save must not outlive this object, nor this its arguments.
class MeanSource {
 public:
  explicit MeanSource(std::span<const Checkpoint> sources);

  Memory MemoryOf(const Terms::Tensor& tensor);
  // Of all sources together.
  int64_t bytes_read() const { return bytes_read_; }

 private:
  class Mean;

  absl::Status Fill(const Terms::Tensor& tensor, int64_t offset, std::span<std::byte> out);
  // `buffers` has room for one step of each source.
  absl::Status FillStep(const Terms::Tensor& tensor, int64_t offset, std::span<std::byte> out,
                        std::span<std::byte> buffers);

  const std::span<const Checkpoint> sources_;
  std::deque<RangeReader> readers_;
  // How many bytes are read from a source at a time, and the room that this takes.
  const int64_t step_;
  int64_t buffer_size_ = 0;
  std::atomic<int64_t> bytes_read_ = 0;
  absl::Mutex mutex_;
  std::vector<Mapping> spare_buffers_ ABSL_GUARDED_BY(mutex_);
  // Last, so that they end first.
  PrefetchedMemory::Reads reads_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_AVERAGE_MEAN_SOURCE_H_
