#include "shard/geometry/runs.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <span>

namespace tiepoint {

Runs::Runs(int64_t origin, std::span<const int64_t> size, std::span<const int64_t> byte_strides,
           int64_t unit)
    : origin_(origin), run_(unit), bytes_(unit) {
  for (size_t axis = size.size(); axis-- > 0;) {
    const int64_t count = size[axis];
    const int64_t stride = byte_strides[axis];
    bytes_ *= count;
    if (count == 1) continue;
    if (axes_.empty() && stride == run_) {
      run_ *= count;
    } else if (!axes_.empty() && stride == axes_.back().count * axes_.back().stride) {
      axes_.back().count *= count;
    } else {
      axes_.push_back({count, stride});
    }
  }
}

Runs Runs::InTensor(const Box& box, const Shape& shape, int64_t unit) {
  const Shape strides = RowMajorStrides(shape, unit);
  int64_t origin = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) origin += box.offset[axis] * strides[axis];
  return {origin, box.size, strides, unit};
}

int64_t Runs::AddressOf(int64_t packed) const {
  int64_t address = origin_ + (packed % run_);
  int64_t rest = packed / run_;
  for (const Axis& axis : axes_) {
    address += rest % axis.count * axis.stride;
    rest /= axis.count;
  }
  return address;
}

int64_t Runs::BytesBelow(int64_t address) const {
  int64_t rest = address - origin_;
  if (rest <= 0) return 0;
  int64_t below = 0;
  int64_t step_bytes = bytes_;
  for (const Axis& axis : std::views::reverse(axes_)) {
    step_bytes /= axis.count;
    const int64_t steps = std::min(rest / axis.stride, axis.count - 1);
    below += steps * step_bytes;
    rest -= steps * axis.stride;
  }
  return below + std::min(rest, run_);
}

Shape RowMajorStrides(const Shape& shape, int64_t unit) {
  Shape strides(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = unit;
    unit *= shape[axis];
  }
  return strides;
}

}  // namespace tiepoint
