#ifndef TIEPOINT_SHARD_GEOMETRY_RUNS_H_
#define TIEPOINT_SHARD_GEOMETRY_RUNS_H_

#include <algorithm>
#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"
#include "tiepoint/shard/piece.h"

namespace tiepoint {

// The bytes [begin, end).
struct ByteRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  friend bool operator==(const ByteRange&, const ByteRange&) = default;
};

// Where the bytes of a box lie in some address space, be it a whole tensor or a rank's memory, as
// equally long contiguous runs. A *packed* position counts the box's own bytes in row-major order.
// One side of a copy is described by its Runs, and packed positions join the two sides.
class Runs {
 public:
  Runs() = default;
  // A non-empty box of `size` with `unit` bytes an element, the first at `origin`.
  Runs(int64_t origin, std::span<const int64_t> size, std::span<const int64_t> byte_strides,
       int64_t unit);
  // A non-empty `box` within a row-major tensor of `shape`.
  static Runs InTensor(const Box& box, const Shape& shape, int64_t unit);

  int64_t origin() const { return origin_; }
  int64_t bytes() const { return bytes_; }
  int64_t run_bytes() const { return run_; }
  bool contiguous() const { return axes_.empty(); }
  // Whether a stride of 0 puts several positions at one address.
  bool Repeats() const {
    return std::ranges::any_of(axes_, [](const Axis& axis) { return axis.stride == 0; });
  }

  int64_t AddressOf(int64_t packed) const;

  // The following two need addresses that grow with the packed position, as those in a tensor do.
  // From the first byte to the last.
  ByteRange Extent() const { return {origin_, AddressOf(bytes_ - 1) + 1}; }
  // The packed positions of the bytes whose addresses are in `addresses`.
  ByteRange Packed(ByteRange addresses) const {
    return {BytesBelow(addresses.begin), BytesBelow(addresses.end)};
  }

  // Calls visit(address, length) for the runs that make up `packed`, in order.
  template <typename Visit>
  void ForEach(ByteRange packed, Visit visit) const;

  friend bool operator==(const Runs&, const Runs&) = default;

 private:
  struct Axis {
    int64_t count;
    int64_t stride;

    friend bool operator==(const Axis&, const Axis&) = default;
  };

  int64_t BytesBelow(int64_t address) const;

  int64_t origin_ = 0;
  int64_t run_ = 0;
  int64_t bytes_ = 0;
  absl::InlinedVector<Axis, 1> axes_;  // innermost first
};

// Strides of a packed row-major array, in multiples of `unit`.
Shape RowMajorStrides(const Shape& shape, int64_t unit);

template <typename Visit>
void Runs::ForEach(ByteRange packed, Visit visit) const {
  if (packed.empty()) return;
  Shape index(axes_.size());
  int64_t address = origin_;
  int64_t rest = packed.begin / run_;
  for (size_t i = 0; i < axes_.size(); ++i) {
    index[i] = rest % axes_[i].count;
    rest /= axes_[i].count;
    address += index[i] * axes_[i].stride;
  }
  int64_t skip = packed.begin % run_;
  for (int64_t left = packed.size(); left > 0; skip = 0) {
    const int64_t length = std::min(run_ - skip, left);
    visit(address + skip, length);
    left -= length;
    for (size_t i = 0; i < axes_.size(); ++i) {
      address += axes_[i].stride;
      if (++index[i] < axes_[i].count) break;
      address -= axes_[i].count * axes_[i].stride;
      index[i] = 0;
    }
  }
}

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_GEOMETRY_RUNS_H_
