#include "shard/geometry/checksum.h"

#include <span>
#include <string>

#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

TEST(ChecksumTest, IsCrc64Nvme) {
  EXPECT_EQ(FormatChecksum(Checksum("123456789")), "ae8b14860a799888");
  EXPECT_EQ(Checksum(""), 0);
}

TEST(ChecksumTest, JoinsWithoutReadingAgain) {
  Random random;
  for (int round = 0; round < 100; ++round) {
    const std::string a = random.Bytes(random.Between(0, 300));
    const std::string b = random.Bytes(random.Between(0, 70'000));
    EXPECT_EQ(JoinChecksums(Checksum(a), Checksum(b), std::ssize(b)), Checksum(a + b));
  }
}

TEST(ChecksumTest, AppendingZerosInTwoStepsIsTheSameAtAnyLength) {
  Random random;
  for (int round = 0; round < 1000; ++round) {
    const uint64_t state = random.engine()();
    const int64_t first = random.Between(0, int64_t{1} << random.Between(0, 60));
    const int64_t second = random.Between(0, int64_t{1} << random.Between(0, 60));
    EXPECT_EQ(JoinChecksums(JoinChecksums(state, 0, first), 0, second),
              JoinChecksums(state, 0, first + second));
  }
}

TEST(ChecksumTest, SparseDigestsOfAnySplitAddUpToTheWhole) {
  Random random;
  for (int round = 0; round < 100; ++round) {
    const std::string whole = random.Bytes(random.Between(1, 5000));
    // Even rounds repeat one gap, as a column shard does.
    const int64_t width = random.Between(1, 40);
    std::vector<SparseDigest> holders(3);
    for (int64_t at = 0, turn = 0; at < std::ssize(whole); ++turn) {
      const auto run =
          std::string_view(whole).substr(at, round % 2 == 0 ? width : random.Between(1, 40));
      holders[turn % 3].Add(at, std::as_bytes(std::span(run)));
      at += std::ssize(run);
    }
    uint64_t sum = 0;
    for (const SparseDigest& holder : holders) sum ^= holder.Finish(std::ssize(whole));
    EXPECT_EQ(sum, DigestOfChecksum(Checksum(whole), std::ssize(whole)));
  }
}

}  // namespace
}  // namespace tiepoint::testing
