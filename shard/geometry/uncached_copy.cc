#include "shard/geometry/uncached_copy.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tiepoint {

void CopyUncached(std::span<const std::byte> from, std::byte* to) {
  size_t done = 0;
#ifdef __x86_64__
  constexpr size_t kLine = 64;
  // For fewer bytes, the fence costs more than is saved.
  constexpr size_t kLeast = 16 << 10;
  if (from.size() >= kLeast) {
    done = -reinterpret_cast<uintptr_t>(to) % kLine;
    std::ranges::copy(from.first(done), to);
    for (; done + kLine <= from.size(); done += kLine) {
      const auto* source = reinterpret_cast<const __m128i_u*>(from.data() + done);
      auto* target = reinterpret_cast<__m128i*>(to + done);
#pragma GCC unroll 4
      for (size_t i = 0; i < kLine / sizeof(__m128i); ++i) {
        _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
      }
    }
    // Without it, another thread or process could hear of the copy before it sees these stores.
    _mm_sfence();
  }
#endif
  std::ranges::copy(from.subspan(done), to + done);
}

}  // namespace tiepoint
