#ifndef TIEPOINT_SHARD_GEOMETRY_DEVICE_MEMORY_H_
#define TIEPOINT_SHARD_GEOMETRY_DEVICE_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tiepoint/shard/piece.h"

namespace tiepoint {

// Indirect memory can have this as a second base, to spare a call for each run of a strided view.
class ViewableMemory {
 public:
  virtual ~ViewableMemory() = default;
  // Memory in which that view appears packed, or one without `indirect` if it cannot be had. The
  // origin and the strides are in bytes.
  virtual absl::StatusOr<Memory> ViewOf(int64_t origin, const Shape& size,
                                        const Shape& strides) = 0;
};

// Indirect memory on a device that copies by itself, to and from pinned host memory.
class DeviceMemory : public IndirectMemory {
 public:
  // Null if it is of another kind.
  static DeviceMemory* Of(const Memory& memory) {
    return dynamic_cast<DeviceMemory*>(memory.indirect.get());
  }

  // Page-aligned pinned memory, which is the caller's until the save or load ends or it asks again.
  virtual absl::StatusOr<std::span<std::byte>> Pinned(int64_t size) = 0;

  // As Read, into such memory. `out` is filled once AwaitRead has returned for it.
  virtual absl::Status StartRead(int64_t byte_offset, std::span<std::byte> out) = 0;
  virtual absl::Status AwaitRead(std::span<std::byte> out) = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_GEOMETRY_DEVICE_MEMORY_H_
