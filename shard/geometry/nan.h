#ifndef TIEPOINT_SHARD_GEOMETRY_NAN_H_
#define TIEPOINT_SHARD_GEOMETRY_NAN_H_

#include <cstddef>
#include <set>
#include <span>

#include "shard/geometry/fragment.h"
#include "tiepoint/shard/dtype.h"

namespace tiepoint {

struct NonFinite {
  bool nan = false;
  bool infinity = false;
};

// `bytes` are whole elements, at any address.
NonFinite FindNonFinite(DType dtype, std::span<const std::byte> bytes);

// Gathers the parameters that are not finite, from their bytes as these pass by.
struct NanFinder {
  void Look(const Fragment& fragment, std::span<const std::byte> bytes) {
    if (fragment.parameter < 0) return;
    const NonFinite found = FindNonFinite(fragment.dtype, bytes);
    if (found.nan) nans.insert(fragment.parameter);
    if (found.infinity) infinities.insert(fragment.parameter);
  }

  std::set<int> nans;
  std::set<int> infinities;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_GEOMETRY_NAN_H_
