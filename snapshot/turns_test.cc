#include "snapshot/turns.h"

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

Inventory Holding(const std::vector<std::string>& names, const float* memory = nullptr) {
  State state;
  for (const std::string& name : names)
    state.model.Add(name, Tensor::Whole(DType::kF32, {1}, memory));
  return Inventory::Of(state);
}

// A rank, with what its keeper would find in its buffers.
struct Rank {
  void Take(const std::vector<std::string>& names, bool for_save = false) {
    if (turns.unsettled()) turns.Settle(/*is_whole=*/true);
    const int buffer = turns.Free();
    turns.Begin(buffer, Holding(names, &memory));
    buffers[buffer] = turns.count();
    if (for_save) turns.NoteSavingLast();
  }
  void Commit(bool is_sound) {
    if (const std::optional<int> spent = turns.NoteCommitted(is_sound)) buffers[*spent] = 0;
  }

  Turns turns;
  float memory = 0;
  std::array<uint64_t, 2> buffers{};
};

std::vector<uint64_t> Chosen(const std::vector<const Rank*>& ranks,
                             const std::map<std::string, bool>& committed = {}) {
  std::deque<v1::Rescue> requests;
  std::vector<const v1::Rescue*> pointers;
  for (const Rank* rank : ranks) {
    v1::Rescue& request = requests.emplace_back();
    *request.mutable_saves() = rank->turns.notes();
    for (const uint64_t number : rank->buffers) {
      if (number > 0) request.add_snapshots(number);
    }
    pointers.push_back(&request);
  }
  return ChooseSnapshots(pointers, committed);
}

TEST(TurnsTest, TheNewestThatAllRanksHaveIsChosenAndTheOneBeforeStandsBy) {
  Rank fast;
  Rank slow;
  for (Rank* rank : {&fast, &slow, &fast, &slow}) rank->Take({"w"});
  EXPECT_THAT(Chosen({&fast, &slow}), ElementsAre(2, 1));
  fast.Take({"w"});
  EXPECT_THAT(Chosen({&fast, &slow}), ElementsAre(2));
}

TEST(TurnsTest, ASnapshotThatIsNotWholeNeverCostsTheOneBefore) {
  Rank rank;
  rank.Take({"w"});
  for (int i = 0; i < 3; ++i) {
    rank.Take({"w"});
    rank.turns.Settle(/*is_whole=*/false);
    EXPECT_THAT(rank.buffers, ::testing::Contains(1));
  }
}

TEST(TurnsTest, ABufferThatIsBeingSavedIsNotWrittenOver) {
  Rank rank;
  rank.Take({"w"}, /*for_save=*/true);
  for (int i = 0; i < 3; ++i) rank.Take({"w"});
  EXPECT_THAT(rank.buffers, ::testing::UnorderedElementsAre(1, 4));
}

TEST(TurnsTest, OnlyASoundSaveOfAllThatASnapshotHoldsOnEveryRankCoversIt) {
  for (const bool is_sound : {true, false}) {
    for (const bool has_all : {true, false}) {
      Rank empty;
      Rank full;
      empty.Take({});
      full.Take({"w", "optimizer"});
      empty.turns.NoteSaving(Holding({}));
      full.turns.NoteSaving(has_all ? Holding({"optimizer", "w", "more"}) : Holding({"w"}));
      for (Rank* rank : {&empty, &full}) rank->Commit(is_sound);
      EXPECT_EQ(Chosen({&empty, &full}).empty(), is_sound && has_all);
    }
  }
}

TEST(TurnsTest, AsynchronousSavesOfLessKeepTheSnapshotThatHoldsMore) {
  Rank rank;
  rank.Take({"w", "optimizer"});
  for (int i = 0; i < 3; ++i) {
    rank.Take({"w"}, /*for_save=*/true);
    rank.Commit(/*is_sound=*/true);
  }
  EXPECT_THAT(Chosen({&rank}), ElementsAre(1));
}

TEST(TurnsTest, AnUnfinishedSaveOfLessComesAfterTheSnapshotThatHoldsMore) {
  Rank rank;
  rank.Take({"w", "optimizer"});
  rank.Take({"w"}, /*for_save=*/true);
  EXPECT_THAT(Chosen({&rank}), ElementsAre(1, 2));
}

TEST(TurnsTest, ASaveCoversASnapshotThatAFailedOneHasLeftInItsBuffer) {
  for (const bool is_settled : {true, false}) {
    Rank rank;
    rank.Take({"w"}, /*for_save=*/true);
    rank.Take({"w"});
    if (is_settled) {
      rank.turns.Settle(/*is_whole=*/true);
      rank.turns.Free();
    }
    rank.turns.Skip();
    rank.Commit(/*is_sound=*/true);
    rank.turns.NoteSaving(Holding({"w"}));
    rank.Commit(/*is_sound=*/true);
    EXPECT_THAT(Chosen({&rank}), IsEmpty());
  }
}

TEST(TurnsTest, ASaveWhoseVerdictWasNeverHeardCountsIfItWasCommitted) {
  Rank rank;
  rank.Take({"w"});
  rank.Take({"w"}, /*for_save=*/true);
  rank.turns.NoteReported("name", "attempt");
  EXPECT_THAT(Chosen({&rank}), ElementsAre(2, 1));
  EXPECT_THAT(Chosen({&rank}, {{"attempt", true}}), IsEmpty());
  EXPECT_THAT(Chosen({&rank}, {{"attempt", false}}), ElementsAre(1));
}

TEST(TurnsTest, ALoadOnAnyRankVoidsTheSnapshotsSoFar) {
  Rank loader;
  Rank other;
  for (Rank* rank : {&loader, &other}) rank->Take({"w"});
  EXPECT_FALSE(loader.turns.IsOverwrittenBy(Holding({"w"}, &other.memory)));
  EXPECT_TRUE(loader.turns.IsOverwrittenBy(Holding({"renamed"}, &loader.memory)));
  loader.turns.VoidAll();
  EXPECT_THAT(Chosen({&loader, &other}), IsEmpty());
  for (Rank* rank : {&loader, &other}) rank->Take({"w"});
  EXPECT_THAT(Chosen({&loader, &other}), ElementsAre(2));
}

}  // namespace
}  // namespace tiepoint::testing
