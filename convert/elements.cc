#include "convert/elements.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <map>
#include <span>
#include <utility>

#include "convert/float_types.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {
namespace {

long double Float8(uint8_t bits, int mantissa_bits, int bias) {
  const int exponent = (bits & 0x7f) >> mantissa_bits;
  const int mantissa =
      (bits & ((1 << mantissa_bits) - 1)) | (exponent > 0 ? 1 << mantissa_bits : 0);
  const long double size = std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  return bits >= 0x80 ? -size : size;
}

long double RealOf(DType dtype, const std::byte* element) {
  constexpr long double kNan = std::numeric_limits<long double>::quiet_NaN();
  const auto byte = ElementAt<uint8_t>(element);
  switch (dtype) {
    case DType::kF8E5M2:  // the upper half of an F16
      return static_cast<float>(std::bit_cast<_Float16>(static_cast<uint16_t>(byte << 8)));
    case DType::kF8E4M3:
      return (byte & 0x7f) == 0x7f ? kNan : Float8(byte, 3, 7);
    case DType::kF8E4M3Fnuz:
      return byte == 0x80 ? kNan : Float8(byte, 3, 8);
    case DType::kF8E5M2Fnuz:
      return byte == 0x80 ? kNan : Float8(byte, 2, 16);
    case DType::kF8E8M0:
      return byte == 0xff ? kNan : std::ldexp(1.0L, byte - 127);
    case DType::kI8:
      return ElementAt<int8_t>(element);
    case DType::kI16:
      return ElementAt<int16_t>(element);
    case DType::kU16:
      return ElementAt<uint16_t>(element);
    case DType::kF16:
      return static_cast<float>(ElementAt<_Float16>(element));
    case DType::kBF16:
      return static_cast<float>(ElementAt<Bfloat16>(element));
    case DType::kI32:
      return ElementAt<int32_t>(element);
    case DType::kU32:
      return ElementAt<uint32_t>(element);
    case DType::kF32:
    case DType::kC64:
      return ElementAt<float>(element);
    case DType::kF64:
      return ElementAt<double>(element);
    case DType::kI64:
      return ElementAt<int64_t>(element);
    case DType::kU64:
      return ElementAt<uint64_t>(element);
    default:
      return byte;
  }
}

}  // namespace

StateDict& PartOf(State& state, const std::string& part) {
  if (part == kModelPart) return state.model;
  return part == kStatePart ? state.tensors : state.parts[part];
}

absl::Status ReadStretches(const Checkpoint& checkpoint, std::span<const Stretch> stretches) {
  std::map<const TensorInfo*, Tensor> wanted;
  for (const auto& [info, range, bytes] : stretches) {
    Tensor one = Tensor::Flat(info->dtype, info->shape, range, bytes);
    if (const auto [earlier, is_new] = wanted.try_emplace(info, one); !is_new) {
      earlier->second.pieces.push_back(std::move(one.pieces.front()));
    }
  }
  State state;
  for (auto& [info, tensor] : wanted) PartOf(state, info->part).Add(info->name, std::move(tensor));
  return checkpoint.Read(state);
}

bool IsPlainFloat(DType dtype) {
  return std::ranges::count(std::array{DType::kF16, DType::kBF16, DType::kF32, DType::kF64},
                            dtype) > 0;
}

void Cast(DType from, const std::byte* in, DType to, std::byte* out, int64_t count) {
  WithFloatType(from, [&]<typename From>(From) {
    WithFloatType(to, [&]<typename To>(To) {
      for (int64_t i = 0; i < count; ++i) {
        const auto value = static_cast<To>(static_cast<float>(ElementAt<From>(in, i)));
        std::memcpy(out + (i * sizeof(To)), &value, sizeof(To));
      }
    });
  });
}

std::complex<long double> ValueOf(DType dtype, const std::byte* element) {
  return {RealOf(dtype, element), dtype == DType::kC64 ? ElementAt<float>(element, 1) : 0};
}

}  // namespace tiepoint
