#ifndef TIEPOINT_SHARD_GEOMETRY_DEVICE_MEMORY_H_
#define TIEPOINT_SHARD_GEOMETRY_DEVICE_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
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

class DeviceCopier;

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

  // The copier, which is the same for all device memory of one job.
  virtual std::shared_ptr<DeviceCopier> copier() const = 0;
};

// Fills a snapshot's buffer straight from the devices. Any thread may call it.
class DeviceCopier {
 public:
  struct Read {
    DeviceMemory* memory = nullptr;
    int64_t byte_offset = 0;
    std::span<std::byte> out;  // within what one call of Pin was given
  };

  virtual ~DeviceCopier() = default;

  // Lets the devices write to these pages by themselves. If a driver refuses, they take a slower
  // way.
  virtual absl::Status Pin(std::span<std::byte> pages) = 0;
  // Undoes one such call. False if a copy that has timed out may yet arrive, so that the pages must
  // stay mapped.
  virtual bool Unpin(std::span<std::byte> pages) = 0;

  // Waits for the work that was queued on the devices before the snapshot.
  virtual absl::Status AwaitQueued() = 0;
  // Call it after AwaitQueued. It returns once all the bytes have arrived.
  virtual absl::Status ReadAll(std::span<const Read> reads) = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_GEOMETRY_DEVICE_MEMORY_H_
