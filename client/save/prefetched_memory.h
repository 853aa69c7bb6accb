#ifndef TIEPOINT_CLIENT_SAVE_PREFETCHED_MEMORY_H_
#define TIEPOINT_CLIENT_SAVE_PREFETCHED_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/posix.h"
#include "shard/geometry/device_memory.h"

namespace tiepoint {

// Memory for a save, whose bytes come from storage. A subclass gives Read. The save asks for
// several ranges ahead, as it would of a GPU, and each is read on a thread of its own, so a far
// store's latency does not add up.
class PrefetchedMemory : public DeviceMemory {
 public:
  // What all such memory of one save shares. That save must ask from one thread. The destructor
  // waits for the reads under way.
  struct Reads {
    Mapping ring;
    std::map<const std::byte*, std::future<absl::Status>> by_buffer;
  };

  explicit PrefetchedMemory(Reads& reads) : reads_(reads) {}

  absl::Status Write(int64_t offset, std::span<const std::byte> in) final;
  absl::StatusOr<std::span<std::byte>> Pinned(int64_t size) final;
  absl::Status StartRead(int64_t offset, std::span<std::byte> out) final;
  absl::Status AwaitRead(std::span<std::byte> out) final;
  // Such a save takes no snapshot.
  std::shared_ptr<DeviceCopier> copier() const final { return nullptr; }

 private:
  Reads& reads_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_SAVE_PREFETCHED_MEMORY_H_
