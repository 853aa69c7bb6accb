#include "shard/plan/merge_plan.h"

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shard/plan/declaration.h"
#include "shard/plan/tie_groups.h"
#include "tests/support/naive.h"

namespace tiepoint::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

absl::StatusOr<MergePlan> PlanOf(const std::vector<std::string>& layouts) {
  return MergePlan::Of(std::vector<std::string_view>(layouts.begin(), layouts.end()));
}

std::string LayoutOf(int rank) {
  static const std::string kBytes(64, 'x');
  State state;
  const Tensor rows = Tensor::Shard(DType::kU8, {4, 2}, Chunk({4, 2}, 0, rank, 2), kBytes.data());
  state.model.Add("sharded", rows);
  state.model.Add("alias", rows);
  state.model.Add("replicated", Tensor::Whole(DType::kU8, {3}, &kBytes[20]));
  return Must(Declaration::Of(state)).layout;
}

TEST(MergePlanTest, OnlyCopiesInOtherMemoryAreDigested) {
  const MergePlan plan = Must(PlanOf({LayoutOf(0), LayoutOf(1), ""}));
  EXPECT_THAT(plan.witnesses()[0], ElementsAre(1));
  EXPECT_THAT(plan.witnesses()[2], IsEmpty());
}

TEST(MergePlanTest, ADamagedLayoutIsRefusedOrStillCoversItsTensors) {
  Random random;
  int refused = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string layout = LayoutOf(1);
    layout[random.Between(0, std::ssize(layout) - 1)] = random.Bytes(1)[0];
    const absl::StatusOr<MergePlan> plan = PlanOf({LayoutOf(0), layout});
    refused += plan.ok() ? 0 : 1;
    if (!plan.ok()) continue;
    for (const MergedTensor& tensor : plan->tensors()) {
      int64_t elements = 0;
      for (const Region& region : tensor.source.regions()) elements += Count(region.box.size);
      ASSERT_EQ(elements * tensor.grid.unit, tensor.grid.bytes);
    }
  }
  EXPECT_GT(refused, 1000);
}

// Of a replicated tensor of which each rank has other bytes. They are never read.
absl::Status PlanDrift(int world_size, int64_t bytes, Tensor::Drift drift) {
  static const char kFirst = 0;
  State state;
  state.model.Add("w", Tensor::Whole(DType::kU8, {bytes}, &kFirst));
  state.model.tensors[0].second.drift = drift;
  const std::vector<std::string> layouts(world_size, Must(Declaration::Of(state)).layout);
  const MergePlan plan = Must(PlanOf(layouts));
  std::vector<std::vector<uint64_t>> digests(world_size);
  for (int rank = 0; rank < world_size; ++rank) digests[rank].push_back(rank);
  return plan.With(Must(plan.FindSplits(plan.witnesses(), digests))).status();
}

TEST(MergePlanTest, DriftMayDoubleALargeCheckpointAndNoMore) {
  EXPECT_OK(PlanDrift(2, 64 << 20, Tensor::Drift::kAllowed));
  EXPECT_THAT(PlanDrift(3, 64 << 20, Tensor::Drift::kAllowed),
              Fails(ErrorKind::kMismatch, "'w'", "more than double", "may_differ"));
  EXPECT_OK(PlanDrift(3, 64 << 20, Tensor::Drift::kExpected));
  EXPECT_OK(PlanDrift(64, 16 << 20, Tensor::Drift::kAllowed));
  EXPECT_THAT(PlanDrift(66, 16 << 20, Tensor::Drift::kAllowed), Fails(ErrorKind::kMismatch, "'w'"));
}

TEST(TieGroupsTest, AChainOfDeclaredTiesKeepsItsHead) {
  const std::vector<NumberedTie> ties = {{{1, 0}, Tie::Claim::kDeclared},
                                         {{3, 1}, Tie::Claim::kDeclared}};
  EXPECT_THAT(JoinTies(4, ties), ElementsAre(ElementsAre(3, 0, 1), ElementsAre(2)));
}

}  // namespace
}  // namespace tiepoint::testing
