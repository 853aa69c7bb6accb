#ifndef TIEPOINT_CONVERT_ELEMENTS_H_
#define TIEPOINT_CONVERT_ELEMENTS_H_

#include <complex>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/info.h"
#include "tiepoint/shard/dtype.h"

namespace tiepoint {

// How many elements are read at a time. They are whole bytes in every dtype.
inline constexpr int64_t kElementsAtOnce = 4 << 20;

// Some of a tensor's elements, in row-major order, and room for their bytes.
struct Stretch {
  const TensorInfo* tensor;
  FlatRange range;
  std::byte* bytes;
};

inline int64_t BytesOf(DType dtype, int64_t elements) { return elements * BitWidth(dtype) / 8; }

StateDict& PartOf(State& state, const std::string& part);

// Fills them all in one load, which is much quicker than one for each small tensor.
absl::Status ReadStretches(const Checkpoint& checkpoint, std::span<const Stretch> stretches);

// F16, BF16, F32 and F64: the dtypes whose values mean something without a scale.
bool IsPlainFloat(DType dtype);

// Between plain floats, as PyTorch does it: through F32, and to the nearest even.
void Cast(DType from, const std::byte* in, DType to, std::byte* out, int64_t count);

// Of an element of eight bits or more. Every one is exact.
std::complex<long double> ValueOf(DType dtype, const std::byte* element);

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_ELEMENTS_H_
