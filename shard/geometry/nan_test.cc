#include "shard/geometry/nan.h"

#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "gtest/gtest.h"

namespace tiepoint::testing {
namespace {

bool HasNan(DType dtype, std::span<const std::byte> bytes) {
  return FindNonFinite(dtype, bytes).nan;
}

// At every position of a vector and of its tail, and at an odd address.
template <typename Word>
void ExpectFound(DType dtype, Word nan, Word number) {
  constexpr size_t kCount = 600;
  std::vector<std::byte> memory(1 + (kCount * sizeof(Word)));
  const std::span<std::byte> bytes = std::span(memory).subspan(1);
  const auto set = [&](size_t i, Word word) {
    std::memcpy(&bytes[i * sizeof(Word)], &word, sizeof(Word));
  };
  for (size_t i = 0; i < kCount; ++i) set(i, number);
  EXPECT_FALSE(HasNan(dtype, bytes)) << DTypeName(dtype);
  for (size_t i = 0; i < kCount; set(i++, number)) {
    set(i, nan);
    ASSERT_TRUE(HasNan(dtype, bytes)) << DTypeName(dtype) << " at " << i;
    ASSERT_FALSE(HasNan(dtype, bytes.first(i * sizeof(Word)))) << DTypeName(dtype) << " at " << i;
  }
}

TEST(NanTest, OneIsFoundAmongTheNumbersThatAreMostLikeIt) {
  ExpectFound<uint8_t>(DType::kF8E5M2, 0x7d, 0xfc);
  ExpectFound<uint8_t>(DType::kF8E4M3, 0xff, 0xfe);
  ExpectFound<uint8_t>(DType::kF8E8M0, 0xff, 0x7f);
  ExpectFound<uint8_t>(DType::kF8E4M3Fnuz, 0x80, 0xff);
  ExpectFound<uint8_t>(DType::kF8E5M2Fnuz, 0x80, 0x00);
  ExpectFound<uint16_t>(DType::kF16, 0x7c01, 0xfc00);
  ExpectFound<uint16_t>(DType::kBF16, 0xff81, 0xff80);
  ExpectFound<uint32_t>(DType::kF32, 0x7f80'0001, 0xff80'0000);
  ExpectFound<uint32_t>(DType::kC64, 0xffff'ffff, 0x7f80'0000);
  ExpectFound<uint64_t>(DType::kF64, 0x7ff0'0000'0000'0001, 0xfff0'0000'0000'0000);
  EXPECT_FALSE(HasNan(DType::kI32, std::vector(64, std::byte{0xff})));
}

TEST(NanTest, AnInfinityIsToldFromANanAndFoundBesideOne) {
  std::vector<float> values(1000, std::numeric_limits<float>::max());
  const auto find = [&] {
    const NonFinite found = FindNonFinite(DType::kF32, std::as_bytes(std::span(values)));
    return std::pair(found.nan, found.infinity);
  };
  EXPECT_EQ(find(), std::pair(false, false));
  values[7] = -std::numeric_limits<float>::infinity();
  EXPECT_EQ(find(), std::pair(false, true));
  values[8] = std::numeric_limits<float>::quiet_NaN();
  EXPECT_EQ(find(), std::pair(true, true));
  values[7] = 0;
  EXPECT_EQ(find(), std::pair(true, false));
  EXPECT_FALSE(FindNonFinite(DType::kF8E4M3, std::vector(64, std::byte{0x7e})).infinity);
}

}  // namespace

}  // namespace tiepoint::testing
