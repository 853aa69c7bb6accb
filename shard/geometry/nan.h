#ifndef TIEPOINT_SHARD_GEOMETRY_NAN_H_
#define TIEPOINT_SHARD_GEOMETRY_NAN_H_

#include <cstddef>
#include <set>
#include <span>

#include "tiepoint/shard/dtype.h"
#include "shard/geometry/fragment.h"

namespace tiepoint {

// `bytes` are whole elements, at any address.
bool HasNan(DType dtype, std::span<const std::byte> bytes);

// Gathers the parameters that hold a NaN, from their bytes as these pass by.
struct NanFinder {
  void Look(const Fragment& fragment, std::span<const std::byte> bytes) {
    if (fragment.parameter >= 0 && HasNan(fragment.dtype, bytes)) found.insert(fragment.parameter);
  }

  std::set<int> found;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_GEOMETRY_NAN_H_
