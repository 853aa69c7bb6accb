#ifndef TIEPOINT_CONVERT_FLOAT_TYPES_H_
#define TIEPOINT_CONVERT_FLOAT_TYPES_H_

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "tiepoint/shard/dtype.h"

namespace tiepoint {

// The plain floating-point dtypes as C++ types, for loops over whole tensors.

template <typename T>
T ElementAt(const std::byte* bytes, int64_t index = 0) {
  T value;
  std::memcpy(&value, bytes + (index * sizeof(T)), sizeof(T));
  return value;
}

struct Bfloat16 {
  Bfloat16() = default;
  explicit Bfloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    // Rounding could carry a NaN into an infinity. PyTorch's vector code gives all ones for any.
    bits = std::isnan(value) ? 0xffff : (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

// Calls `visit` with a value of the type for F16, BF16, F32 or F64.
template <typename Visitor>
void WithFloatType(DType dtype, Visitor visit) {
  if (dtype == DType::kF16) return visit(_Float16{});
  if (dtype == DType::kBF16) return visit(Bfloat16{});
  if (dtype == DType::kF32) return visit(float{});
  return visit(double{});
}

// An element of one of those types, exactly, in a way that the compiler can vectorise.
template <typename T>
double WidenedAt(const std::byte* bytes, int64_t index) {
  return ElementAt<T>(bytes, index);
}
template <>
inline double WidenedAt<Bfloat16>(const std::byte* bytes, int64_t index) {
  return std::bit_cast<float>(uint32_t{ElementAt<uint16_t>(bytes, index)} << 16);
}
template <>
inline double WidenedAt<_Float16>(const std::byte* bytes, int64_t index) {
  const uint32_t half = ElementAt<uint16_t>(bytes, index);
  const uint32_t size = half & 0x7fff;
  // A float's exponent has a bias of 112 more. Adding that twice makes the highest one all ones.
  const uint32_t normal = (size << 13) + ((size >= 0x7c00 ? 224U : 112U) << 23);
  const auto tiny =
      std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24F);
  const uint32_t is_tiny = size < 0x0400 ? ~0U : 0U;
  return std::bit_cast<float>((tiny & is_tiny) | (normal & ~is_tiny) | ((half & 0x8000) << 16));
}

#ifdef __x86_64__
template <typename Loop>
[[gnu::target("arch=x86-64-v4"), gnu::flatten]] void WithAvx512(Loop& loop) {
  loop();
}
template <typename Loop>
[[gnu::target("arch=x86-64-v3"), gnu::flatten]] void WithAvx2(Loop& loop) {
  loop();
}
#endif

// Calls `loop`, compiled for the widest vectors that this processor has.
template <typename Loop>
void Vectorised(Loop loop) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("x86-64-v4")) return WithAvx512(loop);
  if (__builtin_cpu_supports("x86-64-v3")) return WithAvx2(loop);
#endif
  loop();
}

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_FLOAT_TYPES_H_
