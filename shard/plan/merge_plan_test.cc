#include "shard/plan/merge_plan.h"

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "shard/plan/declaration.h"
#include "shard/plan/outline.h"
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

TEST(MergePlanTest, TensorsThatFollowARuleShareACoverAndKeepTheirOwnFragments) {
  static const std::string kBytes(1 << 12, 'x');
  Random random;
  for (int round = 0; round < 200 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    std::vector<State> states(random.Between(1, 12));
    const int rules = static_cast<int>(random.Between(1, 3));
    std::vector<std::pair<Shape, std::vector<std::vector<Box>>>> cuts;
    for (int rule = 0; rule < rules; ++rule) {
      Shape shape(random.Between(0, 3));
      for (int64_t& length : shape) length = random.Between(1, 9);
      cuts.emplace_back(shape, RuleAtRandom(random, shape, static_cast<int>(states.size())));
    }
    for (int number = 0; number < 12; ++number) {
      const auto& [shape, boxes] = cuts[random.Between(0, rules - 1)];
      for (size_t rank = 0; rank < states.size(); ++rank) {
        Tensor tensor{.dtype = DType::kU8, .shape = shape};
        for (const Box& box : boxes[rank]) tensor.pieces.push_back({box, &kBytes[number]});
        states[rank].model.Add(absl::StrCat("t", number), std::move(tensor));
      }
    }
    std::vector<Declaration> declared;
    std::vector<std::string> layouts;
    declared.reserve(states.size());
    layouts.reserve(states.size());
    for (const State& state : states)
      layouts.push_back(declared.emplace_back(Must(Declaration::Of(state))).layout);

    const MergePlan plan = Must(PlanOf(layouts));
    std::set<const void*> covers;
    for (const MergedTensor& tensor : plan.tensors()) {
      covers.insert(tensor.source.id());
      int64_t elements = 0;
      for (const Region& region : tensor.source.regions()) {
        elements += Count(region.box.size);
        for (const Holder& holder : region.holders) {
          const Fragment& fragment = declared[holder.rank].fragments.at(tensor.FragmentOf(holder));
          EXPECT_EQ(fragment.box, region.box);
          const auto number =
              reinterpret_cast<const char*>(fragment.view.memory.address) - kBytes.data();
          EXPECT_EQ(absl::StrCat("t", number), tensor.names[0].name);
        }
      }
      EXPECT_EQ(elements, Count(tensor.shape));
    }
    EXPECT_LE(std::ssize(covers), rules);
  }
}

TEST(MergePlanTest, RanksThatDifferOnlyInTheirBoxesHaveOneOutline) {
  const OutlinedLayout first = OutlinedLayout::Of(LayoutOf(0));
  const OutlinedLayout second = OutlinedLayout::Of(LayoutOf(1));
  EXPECT_EQ(first.outline, second.outline);
  EXPECT_THAT(second.own.boxes(), ElementsAre(2, 0, 2, 2, 0, 3));

  std::vector<v1::OwnBoxes> ranks = {first.own, second.own};
  const std::map<uint64_t, std::string> outlines = {{first.own.outline(), first.outline}};
  EXPECT_OK(MergePlan::Of(ranks, outlines));
  ranks[1].set_boxes(0, 3);
  EXPECT_THAT(MergePlan::Of(ranks, outlines),
              Fails(ErrorKind::kLayout, "'sharded'", "rank 1", "outside"));
  ranks[1].mutable_boxes()->RemoveLast();
  EXPECT_THAT(MergePlan::Of(ranks, outlines), Fails(ErrorKind::kLayout, "rank 1", "malformed"));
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
