#include "shard/geometry/uncached_copy.h"

#include <algorithm>
#include <cstddef>
#include <random>
#include <span>
#include <vector>

#include "gtest/gtest.h"

namespace tiepoint::testing {
namespace {

TEST(CopyUncachedTest, CopiesExactlyItsBytesAtEveryAlignment) {
  constexpr size_t kRoom = 17 << 10;
  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed): repeatable on purpose
  std::vector<std::byte> source(kRoom);
  for (std::byte& byte : source) byte = static_cast<std::byte>((random() % 255) + 1);

  for (size_t offset = 0; offset < 64; ++offset) {
    for (const size_t size : {0, 1, 63, 16383, 16384, 16385, 16447, 16448}) {
      const auto from = std::span(source).subspan(random() % 64, size);
      std::vector<std::byte> expected(kRoom);
      std::ranges::copy(from, &expected[offset]);
      std::vector<std::byte> copied(kRoom);
      CopyUncached(from, &copied[offset]);
      ASSERT_TRUE(copied == expected) << size << " bytes to offset " << offset;
    }
  }
}

TEST(UncachedGatherTest, JoinsExactlyItsRunsAtEveryAlignment) {
  constexpr size_t kRoom = 64 << 10;
  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed): repeatable on purpose
  std::vector<std::byte> source(kRoom);
  for (std::byte& byte : source) byte = static_cast<std::byte>((random() % 255) + 1);

  for (size_t offset = 0; offset < 64; ++offset) {
    for (const size_t length : {1, 16, 63, 64, 192, 1024, 4160}) {
      std::vector<std::byte> expected(kRoom);
      std::vector<std::byte> copied(kRoom);
      {
        UncachedGather gather(&copied[offset]);
        std::byte* to = &expected[offset];
        // The first and the last may be cut anywhere, even to nothing.
        for (size_t run = 0, first = random() % 64; run < 6; ++run) {
          const bool is_cut = run % 5 == 0 && random() % 2 == 0;
          const auto from = std::span(source).subspan(first + (run * (length + 24)),
                                                      is_cut ? random() % length : length);
          to = std::ranges::copy(from, to).out;
          gather.Append(from);
        }
      }
      ASSERT_TRUE(copied == expected) << "runs of " << length << " bytes to offset " << offset;
    }
  }
}

}  // namespace
}  // namespace tiepoint::testing
