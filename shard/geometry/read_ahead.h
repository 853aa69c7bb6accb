#ifndef TIEPOINT_SHARD_GEOMETRY_READ_AHEAD_H_
#define TIEPOINT_SHARD_GEOMETRY_READ_AHEAD_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shard/geometry/device_memory.h"
#include "shard/geometry/fragment.h"
#include "shard/geometry/runs.h"

namespace tiepoint {

// Keeps several copies from a device under way, into a ring of pinned buffers. A *step* is at most
// kLongestStep packed bytes of a view. The views must outlive this.
class ReadAhead {
 public:
  static constexpr int64_t kLongestStep = 4 << 20;

  static bool Serves(const View& view) {
    return view.runs.contiguous() && DeviceMemory::Of(view.memory) != nullptr;
  }

  ReadAhead() = default;
  ReadAhead(const ReadAhead&) = delete;
  ReadAhead& operator=(const ReadAhead&) = delete;
  // Waits until the device has stopped writing to the ring.
  ~ReadAhead();

  // Says that this step will be taken.
  void Expect(const View& view, ByteRange step) { expected_.push_back(ReadOf(view, step)); }
  // The bytes of any step, expected or not. They last until the next call.
  absl::StatusOr<std::span<std::byte>> Take(const View& view, ByteRange step);

 private:
  struct Read {
    DeviceMemory* memory = nullptr;
    ByteRange bytes;

    friend bool operator==(const Read&, const Read&) = default;
  };

  static Read ReadOf(const View& view, ByteRange step);
  std::span<std::byte> Buffer(size_t slot) const;
  absl::Status Start(size_t slot, const Read& read);

  std::deque<Read> expected_;  // expected, and not yet started
  std::span<std::byte> ring_;
  // What is being copied into each buffer. The first is kept for what was not expected.
  std::array<std::optional<Read>, 8> slots_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_GEOMETRY_READ_AHEAD_H_
