#ifndef TIEPOINT_CLIENT_SAVE_SNAPSHOT_H_
#define TIEPOINT_CLIENT_SAVE_SNAPSHOT_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/posix.h"
#include "shard/geometry/fragment.h"

namespace tiepoint {

// The copy that an asynchronous save works from. Its memory is used again for the next, since
// filling fresh pages takes many times as long. One thread at a time may use it.
class Snapshot {
 public:
  // Stops the touching first, and frees the memory.
  void Clear();

  // Starts touching room for this many bytes. That ends the last copy.
  absl::Status Prepare(int64_t bytes);

  // Points each fragment whose memory has no owner at a packed copy, which lasts until the next
  // call. It makes those copies now, except where the memory is marked copy_later.
  absl::Status Take(std::span<Fragment> fragments);
  // The same into the caller's memory, which `room` gives for a size, and for every fragment.
  using Room = absl::FunctionRef<absl::StatusOr<std::span<std::byte>>(int64_t)>;
  absl::Status TakeAll(std::span<Fragment> fragments, Room room);
  // Makes the others.
  absl::Status Complete();

 private:
  struct Copy {
    View source;
    ByteRange place;  // in the buffer
  };

  absl::Status MakeRoom(int64_t bytes);
  absl::Status Take(std::span<Fragment> fragments, bool owned_too, Room room);
  absl::Status Make(std::span<const Copy> copies, int workers) const;

  Mapping buffer_;
  std::span<std::byte> room_;  // of the last copy
  std::vector<Copy> later_;
  std::jthread toucher_;  // after the buffer, so that it ends first
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_SAVE_SNAPSHOT_H_
