#include "shard/geometry/uncached_copy.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

namespace tiepoint {

namespace {

constexpr size_t kLine = 64;
constexpr size_t kAlignment = 16;

// Copies whole lines to aligned memory, and fetches what lies `ahead` of each unless that is 0.
// Returns the bytes that it has copied.
size_t StreamLines([[maybe_unused]] std::span<const std::byte> from, [[maybe_unused]] std::byte* to,
                   [[maybe_unused]] uintptr_t ahead) {
  size_t done = 0;
#ifdef __x86_64__
  for (; done + kLine <= from.size(); done += kLine) {
    const auto* source = reinterpret_cast<const __m128i_u*>(from.data() + done);
    auto* target = reinterpret_cast<__m128i*>(to + done);
    if (ahead != 0) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside any object, and is not read.
      __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(source) + ahead));
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < kLine / sizeof(__m128i); ++i) {
      _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
    }
  }
#endif
  return done;
}

// Without the fence, another thread or process could hear of a copy before it sees the stores.
void Fence() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace

void CopyUncached(std::span<const std::byte> from, std::byte* to) {
  // For fewer bytes, the fence costs more than is saved.
  constexpr size_t kLeast = 16 << 10;
  size_t done = 0;
  if (from.size() >= kLeast) {
    done = -reinterpret_cast<uintptr_t>(to) % kLine;
    std::ranges::copy(from.first(done), to);
    done += StreamLines(from.subspan(done), to + done, 0);
    Fence();
  }
  std::ranges::copy(from.subspan(done), to + done);
}

UncachedGather::~UncachedGather() { Fence(); }

void UncachedGather::Append(std::span<const std::byte> run) {
  // The processor's own prefetching does not jump from run to run.
  constexpr size_t kBytesAhead = 4 << 10;
  const auto address = reinterpret_cast<uintptr_t>(run.data());
  const uintptr_t last = std::exchange(last_run_, address);
  size_t done = 0;
  // Stream only whole lines: a line that gets both streaming and ordinary stores is slower than
  // with either kind alone.
  if (!run.empty() && run.size() % kLine == 0 &&
      reinterpret_cast<uintptr_t>(to_) % kAlignment == 0) {
    const size_t runs_ahead = last == 0 ? 0 : std::max<size_t>(kBytesAhead / run.size(), 1);
    done = StreamLines(run, to_, runs_ahead * (address - last));
  }
  to_ = std::ranges::copy(run.subspan(done), to_ + done).out;
}

}  // namespace tiepoint
