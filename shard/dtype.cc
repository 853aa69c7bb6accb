#include "tiepoint/shard/dtype.h"

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

struct Traits {
  std::string_view name;
  int bits;
};

// In the order of the enumeration.
constexpr auto kTraits = std::to_array<Traits>({
    {"BOOL", 8},        {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"U8", 8},
    {"I8", 8},          {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
    {"I32", 32},        {"U32", 32},    {"F32", 32},    {"C64", 64},    {"F64", 64},
    {"I64", 64},        {"U64", 64},
});
static_assert(kTraits.size() == static_cast<size_t>(DType::kU64) + 1);

constexpr auto kAll = [] {
  std::array<DType, kTraits.size()> all{};
  for (size_t i = 0; i < all.size(); ++i) all[i] = static_cast<DType>(i);
  return all;
}();

}  // namespace

std::span<const DType> AllDTypes() { return kAll; }

std::string_view DTypeName(DType dtype) { return kTraits[static_cast<size_t>(dtype)].name; }

absl::StatusOr<DType> ParseDType(std::string_view name) {
  for (DType dtype : kAll) {
    if (DTypeName(dtype) == name) return dtype;
  }
  return LayoutError(absl::StrCat("dtype ", Quote(name), " is not one that safetensors stores"));
}

int BitWidth(DType dtype) { return kTraits[static_cast<size_t>(dtype)].bits; }

}  // namespace tiepoint
