#ifndef TIEPOINT_STATS_TALLY_H_
#define TIEPOINT_STATS_TALLY_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "tiepoint/shard/dtype.h"

namespace tiepoint {

// Of a tensor's values. The first two are of the finite ones, and 0 if there are none.
struct Magnitudes {
  double rms = 0;
  double largest = 0;  // in absolute value
  int64_t non_finite = 0;
};

// True for the floating-point dtypes, except those of six bits, whose packing no standard fixes.
bool CanTally(DType dtype);

// Sums up a tensor's values, a stretch at a time and in any order.
class ValueTally {
 public:
  // Of whole elements.
  static ValueTally Of(DType dtype, std::span<const std::byte> bytes);

  void Add(const ValueTally& other);
  Magnitudes Result() const;

 private:
  void AddValue(long double value, int64_t times = 1);
  void AddBytes(DType dtype, std::span<const std::byte> bytes);
  template <typename T>
  void AddFloats(std::span<const std::byte> bytes);

  // The square of any double fits.
  long double squares_ = 0;
  double largest_ = 0;
  int64_t finite_ = 0;
  int64_t non_finite_ = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_STATS_TALLY_H_
