#include "shard/geometry/nan.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace tiepoint {
namespace {

// With its sign masked off, a NaN is a larger integer than any other value, and an infinity is the
// next. So the largest word tells, which takes two instructions for each vector.
template <typename Word>
struct Pattern {
  Word flip;
  Word mask;
  Word largest_number;
  bool has_infinity = true;  // which is then the largest number
};

template <typename Word, size_t kVectorBytes>
[[gnu::always_inline]] inline Word Scan(Pattern<Word> pattern, std::span<const std::byte> bytes) {
  using Vector [[gnu::vector_size(kVectorBytes)]] = Word;
  // Several chains, so that no comparison waits for the one before.
  constexpr size_t kChains = 4;
  Vector largest[kChains] =
      {};  // NOLINT(modernize-avoid-c-arrays): a template drops the attribute.
  size_t at = 0;
  for (; at + sizeof(largest) <= bytes.size(); at += sizeof(largest)) {
#pragma GCC unroll 4
    for (size_t chain = 0; chain < kChains; ++chain) {
      Vector words;
      std::memcpy(&words, &bytes[at + (chain * kVectorBytes)], kVectorBytes);
      words = (words ^ pattern.flip) & pattern.mask;
      largest[chain] = words > largest[chain] ? words : largest[chain];
    }
  }
  for (size_t chain = 1; chain < kChains; ++chain)
    largest[0] = largest[chain] > largest[0] ? largest[chain] : largest[0];
  Word found = 0;
  for (size_t lane = 0; lane < kVectorBytes / sizeof(Word); ++lane)
    found = std::max<Word>(found, largest[0][lane]);
  for (; at + sizeof(Word) <= bytes.size(); at += sizeof(Word)) {
    Word word = 0;
    std::memcpy(&word, &bytes[at], sizeof(Word));
    found = std::max<Word>(found, (word ^ pattern.flip) & pattern.mask);
  }
  return found;
}

#ifdef __x86_64__
template <typename Word>
[[gnu::target("avx512bw")]] Word ScanAvx512(Pattern<Word> pattern,
                                            std::span<const std::byte> bytes) {
  return Scan<Word, 64>(pattern, bytes);
}

template <typename Word>
[[gnu::target("avx2")]] Word ScanAvx2(Pattern<Word> pattern, std::span<const std::byte> bytes) {
  return Scan<Word, 32>(pattern, bytes);
}
#endif

template <typename Word>
Word ScanWidest(Pattern<Word> pattern, std::span<const std::byte> bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) return ScanAvx512(pattern, bytes);
  if (__builtin_cpu_supports("avx2")) return ScanAvx2(pattern, bytes);
#endif
  return Scan<Word, 16>(pattern, bytes);
}

template <typename Word>
NonFinite Find(Pattern<Word> pattern, std::span<const std::byte> bytes) {
  const Word largest = ScanWidest(pattern, bytes);
  NonFinite found{largest > pattern.largest_number,
                  pattern.has_infinity && largest == pattern.largest_number};
  if (!found.nan || !pattern.has_infinity) return found;
  // A NaN hides an infinity. This makes infinities, and nothing else, the largest word.
  pattern.flip = pattern.mask ^ pattern.largest_number;
  found.infinity = ScanWidest(pattern, bytes) == pattern.mask;
  return found;
}

}  // namespace

NonFinite FindNonFinite(DType dtype, std::span<const std::byte> bytes) {
  switch (dtype) {
    case DType::kF8E5M2:
      return Find<uint8_t>({0, 0x7f, 0x7c}, bytes);
    case DType::kF8E4M3:
      return Find<uint8_t>({0, 0x7f, 0x7e, false}, bytes);
    case DType::kF8E8M0:
      return Find<uint8_t>({0, 0xff, 0xfe, false}, bytes);
    case DType::kF8E4M3Fnuz:
    case DType::kF8E5M2Fnuz:
      // These dtypes have one NaN, with the bits that -0 would have.
      return Find<uint8_t>({0x7f, 0xff, 0xfe, false}, bytes);
    case DType::kF16:
      return Find<uint16_t>({0, 0x7fff, 0x7c00}, bytes);
    case DType::kBF16:
      return Find<uint16_t>({0, 0x7fff, 0x7f80}, bytes);
    case DType::kF32:
    case DType::kC64:
      return Find<uint32_t>({0, 0x7fff'ffff, 0x7f80'0000}, bytes);
    case DType::kF64:
      return Find<uint64_t>({0, 0x7fff'ffff'ffff'ffff, 0x7ff0'0000'0000'0000}, bytes);
    default:
      return {};
  }
}

}  // namespace tiepoint
