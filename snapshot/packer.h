#ifndef TIEPOINT_SNAPSHOT_PACKER_H_
#define TIEPOINT_SNAPSHOT_PACKER_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shard/geometry/fragment.h"

namespace tiepoint {

// Copies a rank's fragments into one buffer, each packed. One thread at a time may use it.
class Packer {
 public:
  // Gives a buffer of at least this size.
  using Room = absl::FunctionRef<absl::StatusOr<std::span<std::byte>>(int64_t)>;

  // Points each fragment at its copy, and makes the copies now, except where the memory is marked
  // copy_later. Without `owned_too`, it leaves the fragments whose memory has an owner as they are.
  absl::Status Pack(std::span<Fragment> fragments, bool owned_too, Room room);
  // Makes the copies that were left for later.
  absl::Status Complete();

 private:
  struct Copy {
    View source;
    ByteRange place;  // in the buffer
  };

  absl::Status Make(std::span<const Copy> copies, int workers) const;

  std::span<std::byte> room_;
  std::vector<Copy> later_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SNAPSHOT_PACKER_H_
