#ifndef TIEPOINT_COPY_COPY_SOURCE_H_
#define TIEPOINT_COPY_COPY_SOURCE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "client/load/checkpoint_reader.h"
#include "client/save/prefetched_memory.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {

// All files of an open checkpoint, as the attached files of a save. That save must not outlive this
// object.
class CopySource {
 public:
  CopySource(const CheckpointReader& reader, const v1::ListFilesResponse& listed);

  const StateDict& files() const { return files_; }
  int64_t size() const { return size_; }
  int64_t bytes_read() const { return bytes_read_; }

 private:
  class File;

  const CheckpointReader& reader_;
  int64_t size_ = 0;
  std::atomic<int64_t> bytes_read_ = 0;
  StateDict files_;
  // Last, so that they end first.
  PrefetchedMemory::Reads reads_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_COPY_COPY_SOURCE_H_
