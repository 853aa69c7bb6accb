#include "shard/geometry/checksum.h"

#include <isa-l/crc64.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "absl/strings/str_format.h"

namespace tiepoint {
namespace {

// A CRC's state is a polynomial over GF(2), reflected: bit 63 is the coefficient of x^0.
// Appending a zero byte multiplies it by x^8.
constexpr uint64_t kPolynomial = 0x9a6c9329ac4bc9b5;
constexpr uint64_t kOne = uint64_t{1} << 63;

constexpr uint64_t TimesX(uint64_t a) { return (a >> 1) ^ (kPolynomial & -(a & 1)); }

constexpr uint64_t MultiplyBitwise(uint64_t a, uint64_t b) {
  uint64_t product = 0;
  for (; a != 0; a <<= 1, b = TimesX(b)) product ^= b & -(a >> 63);
  return product;
}

#ifdef __x86_64__
// x^128 divided by the polynomial, without the leading x^64.
constexpr uint64_t kReciprocal = [] {
  uint64_t quotient = 0;
  uint64_t rest = kPolynomial;
  for (int bit = 0; bit < 64; ++bit, rest = TimesX(rest)) quotient |= (rest & 1) << bit;
  return quotient;
}();

// upper * x^64 + lower.
struct Product {
  uint64_t upper;
  uint64_t lower;
};

[[gnu::target("pclmul")]] Product CarrylessProduct(uint64_t a, uint64_t b) {
  // NOLINTBEGIN(portability-simd-intrinsics): there is no portable name for this instruction.
  const __m128i product = _mm_clmulepi64_si128(_mm_cvtsi64_si128(static_cast<int64_t>(a)),
                                               _mm_cvtsi64_si128(static_cast<int64_t>(b)), 0);
  // NOLINTEND(portability-simd-intrinsics)
  const auto [low, high] = std::bit_cast<std::array<uint64_t, 2>>(product);
  // In the reflected form the 127-bit product ends one bit short, hence the shift.
  return {low << 1, (high << 1) | (low >> 63)};
}

// Barrett's reduction.
[[gnu::target("pclmul")]] uint64_t MultiplyCarryless(uint64_t a, uint64_t b) {
  const auto [upper, lower] = CarrylessProduct(a, b);
  const uint64_t quotient = upper ^ CarrylessProduct(upper, kReciprocal).upper;
  return lower ^ CarrylessProduct(quotient, kPolynomial).lower;
}
#endif

uint64_t Multiply(uint64_t a, uint64_t b) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("pclmul")) return MultiplyCarryless(a, b);
#endif
  return MultiplyBitwise(a, b);
}

// Entry [n][digit] appends digit * 256^n zero bytes.
constexpr auto kZeroPowers = [] {
  std::array<std::array<uint64_t, 256>, 8> powers{};
  uint64_t step = kOne >> 8;
  for (auto& row : powers) {
    row[0] = kOne;
    for (size_t digit = 1; digit < row.size(); ++digit)
      row[digit] = MultiplyBitwise(step, row[digit - 1]);
    step = MultiplyBitwise(step, row.back());
  }
  return powers;
}();

uint64_t AppendZeros(uint64_t state, int64_t count) {
  auto digits = static_cast<uint64_t>(count);
  for (size_t n = 0; digits != 0 && state != 0; ++n, digits >>= 8) {
    if (digits % 256 != 0) state = Multiply(state, kZeroPowers[n][digits % 256]);
  }
  return state;
}

}  // namespace

uint64_t Checksum(std::span<const std::byte> bytes, uint64_t previous) {
  return crc64_rocksoft_refl(previous, reinterpret_cast<const unsigned char*>(bytes.data()),
                             bytes.size());
}

uint64_t JoinChecksums(uint64_t first, uint64_t second, int64_t second_length) {
  return AppendZeros(first, second_length) ^ second;
}

std::string FormatChecksum(uint64_t checksum) { return absl::StrFormat("%016x", checksum); }

uint64_t DigestOfChecksum(uint64_t checksum, int64_t length) {
  const uint64_t checksum_of_zeros = ~AppendZeros(~uint64_t{0}, length);
  return checksum ^ checksum_of_zeros;
}

void SparseDigest::Add(int64_t position, std::span<const std::byte> bytes) {
  if (position != position_ && state_ != 0) Skip(position - position_);
  // The checksum inverts its state on the way in and out.
  state_ = ~Checksum(bytes, ~state_);
  position_ = position + std::ssize(bytes);
}

uint64_t SparseDigest::Finish(int64_t end) const { return AppendZeros(state_, end - position_); }

void SparseDigest::Skip(int64_t gap) {
  if (gap != table_gap_) {
    if (gap != last_gap_) {
      last_gap_ = gap;
      state_ = AppendZeros(state_, gap);
      return;
    }
    uint64_t image = AppendZeros(kOne, gap);
    for (int digit = 15; digit >= 0; --digit) {
      auto& row = table_[digit];
      row[0] = 0;
      for (int bit = 8; bit > 0; bit >>= 1, image = TimesX(image)) row[bit] = image;
      for (int n = 3; n < 16; ++n) row[n] = row[n & -n] ^ row[n & (n - 1)];
    }
    table_gap_ = gap;
  }
  uint64_t skipped = 0;
  for (int digit = 0; digit < 16; ++digit) skipped ^= table_[digit][(state_ >> (4 * digit)) & 15];
  state_ = skipped;
}

}  // namespace tiepoint
