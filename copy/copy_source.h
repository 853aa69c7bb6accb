#ifndef TIEPOINT_COPY_COPY_SOURCE_H_
#define TIEPOINT_COPY_COPY_SOURCE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "base/posix.h"
#include "client/load/checkpoint_reader.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {

// All files of an open checkpoint, as the attached files of a save. That save reads several ranges
// ahead, each on a thread of its own, so a far store's latency does not add up. It must not outlive
// this object, and must ask from one thread.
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
  Mapping ring_;
  StateDict files_;
  // By their buffers. Last, so that they end first.
  std::map<const std::byte*, std::future<absl::Status>> reads_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_COPY_COPY_SOURCE_H_
