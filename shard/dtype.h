#ifndef TIEPOINT_SHARD_DTYPE_H_
#define TIEPOINT_SHARD_DTYPE_H_

#include <span>
#include <string_view>

#include "absl/status/statusor.h"

namespace tiepoint {

// Every element type of safetensors. Files and messages hold the name, never the number.
enum class DType {
  kBool,
  kF4,
  kF6E2M3,
  kF6E3M2,
  kU8,
  kI8,
  kF8E5M2,
  kF8E4M3,
  kF8E8M0,
  kF8E4M3Fnuz,
  kF8E5M2Fnuz,
  kI16,
  kU16,
  kF16,
  kBF16,
  kI32,
  kU32,
  kF32,
  kC64,
  kF64,
  kI64,
  kU64,
};

std::span<const DType> AllDTypes();

// The name in a safetensors header, such as "BF16".
std::string_view DTypeName(DType dtype);

// The reverse of DTypeName. A layout error for any other text.
absl::StatusOr<DType> ParseDType(std::string_view name);

int BitWidth(DType dtype);

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_DTYPE_H_
