#ifndef TIEPOINT_SHARD_GEOMETRY_FRAGMENT_H_
#define TIEPOINT_SHARD_GEOMETRY_FRAGMENT_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shard/geometry/geometry.h"
#include "shard/geometry/runs.h"
#include "tiepoint/shard/piece.h"

namespace tiepoint {

// A box's worth of a rank's memory, and strided copies out of it and into it.
struct View {
  // The bytes at `packed` if they lie in one stretch that the CPU can address, or else nothing.
  std::span<std::byte> Direct(ByteRange packed) const;

  // Copy `buffer.size()` bytes, starting at the packed position `begin`.
  absl::Status Gather(int64_t begin, std::span<std::byte> buffer) const;
  absl::Status Scatter(int64_t begin, std::span<const std::byte> buffer) const;

  absl::Status Zero() const;

  Memory memory;
  Runs runs;
};

// The one form that every kind of piece is reduced to: a non-empty box of a tensor's grid, without
// padding, and the memory that holds it.
struct Fragment {
  // The same memory as the whole of a tensor that has the size of the box.
  Fragment Alone() const {
    Fragment alone = *this;
    alone.box.offset.assign(box.size.size(), 0);
    alone.tensor_bytes = in_tensor.bytes();
    alone.in_tensor = Runs(0, {}, {}, alone.tensor_bytes);
    return alone;
  }

  Box box;
  Runs in_tensor;
  int64_t tensor_bytes = 0;
  View view;
  // Where a save is to look for NaNs in it: its position in Declaration::parameters, and its dtype.
  int parameter = -1;
  DType dtype = DType::kU8;
};

// A tensor's pieces, reduced.
struct Fragments {
  // A layout error if a piece is malformed or leaves the tensor.
  static absl::StatusOr<Fragments> Of(const Tensor& tensor);

  // Whether both have some bytes, and the very same ones of the same memory.
  bool SameViewAs(const Fragments& other) const;

  std::vector<Fragment> held;
  std::vector<View> padding;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_GEOMETRY_FRAGMENT_H_
