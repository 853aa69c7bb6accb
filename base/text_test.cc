#include "base/text.h"

#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

TEST(TextTest, QuotingKeepsLettersAndDisarmsControls) {
  EXPECT_EQ(Quote("poids é"), "'poids é'");
  EXPECT_EQ(Quote("x\x1b[2J\n"), "'x\\x1b[2J\\n'");
  EXPECT_EQ(Quote("\u009bJ"), "'\\xc2\\x9bJ'");
  EXPECT_EQ(Quote("\xff"), "'\\xff'");
}

TEST(TextTest, RanksAreSortedAndRunsShortened) {
  EXPECT_EQ(FormatRanks({3, 3}), "rank 3");
  EXPECT_EQ(FormatRanks({9, 2, 1, 5, 6, 7, 8}), "ranks 1, 2, 5-9");
}

TEST(TextTest, BytesHaveThreeDigits) {
  EXPECT_EQ(FormatBytes(999), "999 B");
  EXPECT_EQ(FormatBytes(999'999), "1 MB");
  EXPECT_EQ(FormatBytes(2'471'628'800), "2.47 GB");
}

}  // namespace
}  // namespace tiepoint::testing
