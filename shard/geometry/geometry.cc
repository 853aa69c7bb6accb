#include "shard/geometry/geometry.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "shard/describe.h"
#include "shard/geometry/runs.h"
#include "shard/limits.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {

absl::StatusOr<Grid> Grid::Of(DType dtype, std::span<const int64_t> shape) {
  TP_RETURN_IF_ERROR(CheckSize(shape));
  const int bits = BitWidth(dtype);
  const int64_t total_bits = Volume(shape) * bits;
  if (total_bits % 8 != 0) {
    return LayoutError(absl::StrCat("shape ", FormatShape(shape), " of ", DTypeName(dtype),
                                    " is not a whole number of bytes"));
  }
  Grid grid{Shape(shape.begin(), shape.end()), std::max(bits / 8, 1), total_bits / 8};
  if (bits < 8) {
    int64_t row_bits = bits;
    for (; row_bits % 8 != 0; grid.shape.pop_back()) row_bits *= grid.shape.back();
    grid.shape.push_back(row_bits / 8);
  }
  return grid;
}

absl::Status CheckSize(std::span<const int64_t> size) {
  if (size.size() > kMaxAxes) {
    return LayoutError(absl::StrCat(size.size(), " axes are more than the limit of ", kMaxAxes));
  }
  int64_t product = 1;
  for (int64_t length : size) {
    if (length < 0) return LayoutError(absl::StrCat(FormatShape(size), " has a negative entry"));
    // An axis of length 0 does not excuse the others: strides are products of them.
    if (__builtin_mul_overflow(product, std::max<int64_t>(length, 1), &product) ||
        product > kMaxElements) {
      return LayoutError(
          absl::StrCat(FormatShape(size), " has more elements than the limit of ", kMaxElements));
    }
  }
  return absl::OkStatus();
}

int64_t Volume(std::span<const int64_t> size) {
  int64_t volume = 1;
  for (int64_t length : size) volume *= length;
  return volume;
}

bool Contains(const Shape& shape, const Box& box) {
  if (box.offset.size() != shape.size() || box.size.size() != shape.size()) return false;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t offset = box.offset[axis];
    if (offset < 0 || box.size[axis] < 0 || box.size[axis] > shape[axis] - offset) return false;
  }
  return true;
}

std::vector<Box> BoxesOfRange(const Shape& size, FlatRange range) {
  if (range.begin >= range.end) return {};
  if (size.empty()) return {Box{}};
  const Shape strides = RowMajorStrides(size, 1);
  std::vector<Box> boxes;
  for (int64_t at = range.begin; at < range.end;) {
    // Take as many steps as fit along the outermost axis on whose boundary we stand.
    size_t axis = 0;
    while (at % strides[axis] != 0 || range.end - at < strides[axis]) ++axis;
    Box box{Shape(size.size(), 0), size};
    for (size_t outer = 0; outer <= axis; ++outer) {
      box.offset[outer] = at / strides[outer] % size[outer];
      box.size[outer] = 1;
    }
    box.size[axis] = std::min(size[axis] - box.offset[axis], (range.end - at) / strides[axis]);
    at += box.size[axis] * strides[axis];
    boxes.push_back(std::move(box));
  }
  return boxes;
}

}  // namespace tiepoint
