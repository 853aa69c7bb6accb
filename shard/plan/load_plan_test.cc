#include "shard/plan/load_plan.h"

#include <vector>

#include "tests/support/naive.h"

namespace tiepoint::testing {
namespace {

// The reads for boxes of a [100, 100] tensor at byte 1000, in blocks of 100 and reads of 4000.
std::vector<ByteRange> ReadsFor(const std::vector<Box>& boxes) {
  Tensor tensor{DType::kU8, {100, 100}};
  for (const Box& box : boxes) tensor.pieces.push_back({box, &tensor});
  const Fragments fragments = Must(Fragments::Of(tensor));
  std::vector<Want> wants;
  wants.reserve(fragments.held.size());
  for (const Fragment& fragment : fragments.held) wants.push_back({&fragment, 0, 1000});
  std::vector<ByteRange> ranges;
  for (const PlannedRead& read : PlanReads(wants, 100, 4000)) ranges.push_back(read.range);
  return ranges;
}

TEST(LoadPlanTest, ReadsOnlyTheBlocksThatAreWanted) {
  EXPECT_EQ(ReadsFor({Rows({100, 100}, 50, 60), {{2, 10}, {1, 5}}}),
            (std::vector<ByteRange>{{1200, 1300}, {6000, 7000}}));
}

TEST(LoadPlanTest, ReadsEachBlockOnceForAllItsFragments) {
  EXPECT_EQ(ReadsFor({Chunk({100, 100}, 1, 0, 4), Chunk({100, 100}, 1, 2, 4)}),
            (std::vector<ByteRange>{{1000, 4000}, {4000, 8000}, {8000, 11000}}));
}

}  // namespace
}  // namespace tiepoint::testing
