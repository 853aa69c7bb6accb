// What ranks tell each other, through a real server.

#include <string>

#include "shard/limits.h"
#include "tests/support/service_fixture.h"

namespace tiepoint::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;
using GatherTest = ServiceTest;

TEST_F(GatherTest, EachDistinctMessageComesOnceUnderItsLowestRank) {
  RunJob(5, [](int rank, Checkpointer& job) {
    const std::string own = rank == 0 ? "" : std::string(1 + (rank % 2), 'a');
    EXPECT_THAT(Must(job.Gather("names", own)), ElementsAre(Pair(1, "aa"), Pair(2, "a")));
  });
}

TEST_F(GatherTest, TooMuchIsRefusedOnAllRanksAndTheJobGoesOn) {
  RunJob(2, [](int rank, Checkpointer& job) {
    const std::string half((kMaxGatheredBytes / 2) + rank, 'a');
    EXPECT_EQ(job.Gather("together", half).status().code(), absl::StatusCode::kResourceExhausted);
    EXPECT_FALSE(job.Gather("alone", rank == 0 ? "a" : half + half).ok());
    EXPECT_THAT(Must(job.Gather("names", "a")), ElementsAre(Pair(0, "a")));
  });
}

}  // namespace
}  // namespace tiepoint::testing
