#ifndef TIEPOINT_SHARD_GEOMETRY_GEOMETRY_H_
#define TIEPOINT_SHARD_GEOMETRY_GEOMETRY_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tiepoint/shard/dtype.h"
#include "tiepoint/shard/piece.h"

namespace tiepoint {

// A tensor as an array of whole-byte units, in which all boxes are counted. A unit is an element,
// except with dtypes below eight bits: there it is a byte, and trailing axes are joined until a
// row is whole bytes.
struct Grid {
  // A layout error for a negative or excessive shape, or one that is not whole bytes.
  static absl::StatusOr<Grid> Of(DType dtype, std::span<const int64_t> shape);

  Shape shape;
  int64_t unit = 1;
  int64_t bytes = 0;
};

// A layout error unless `size` has few enough axes and elements, and none negative.
absl::Status CheckSize(std::span<const int64_t> size);

// The number of elements. `size` must have passed CheckSize.
int64_t Volume(std::span<const int64_t> size);

// Whether `box` has the axes of `shape` and lies within it.
bool Contains(const Shape& shape, const Box& box);

// The boxes, fewer than two an axis, that make up `range` of a row-major array of `size`, in order.
std::vector<Box> BoxesOfRange(const Shape& size, FlatRange range);

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_GEOMETRY_GEOMETRY_H_
