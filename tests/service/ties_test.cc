// Ties, replicas and plain values, through a real server.

#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "tests/support/service_fixture.h"

namespace tiepoint::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using TiesTest = ServiceTest;
using ReplicasTest = ServiceTest;

Whole Renamed(Whole whole, const std::string& name) {
  whole.name = name;
  return whole;
}

// Gives the model's last tensor another name.
void AddAlias(Holding& rank, const std::string& name) {
  rank.state.model.Add(name, rank.state.model.tensors.back().second);
}

TEST_F(TiesTest, OneParameterUnderThreeNamesIsStoredOnceAndLoadsByTheThird) {
  const Whole w = Make("wte", {6, 4});
  std::vector<Holding> ranks(2);
  for (int rank = 0; rank < 2; ++rank) {
    ranks[rank].Add(w, Chunk(w.shape, 0, rank, 2));
    AddAlias(ranks[rank], "single");
    AddAlias(ranks[rank], "multi.0");
  }
  const Info info = Must(Save("a", ranks));
  ASSERT_EQ(info.ties.size(), 1);
  EXPECT_THAT(info.ties[0].names, ElementsAre("wte", "multi.0", "single"));
  ExpectStored("a", {w});
  ExpectLoads("a", {Renamed(w, "multi.0")}, {1, 3});
}

TEST_F(TiesTest, PipelineStagesStoreTheEmbeddingOnceUntilOneElementDiffers) {
  const Whole w = Make("embed", {6, 4});
  std::vector<Holding> ranks(3);
  ranks[0].Add(w);
  char* head = ranks[2].Add(Renamed(w, "head"));
  for (Holding& rank : ranks) rank.state.model.ties = {{{"embed", "head"}}};
  ASSERT_OK(Save("a", ranks));
  ExpectStored("a", {w});

  head[50] ^= 1;
  ExpectRefused(ranks,
                Fails(ErrorKind::kMismatch, "'embed' on rank 0", "'head' on rank 2", "differ"));
}

TEST_F(TiesTest, TiedCopiesAreComparedHoweverEachIsSharded) {
  const Whole w = Make("embed", {90, 64});
  std::vector<Holding> ranks(4);
  char* column = nullptr;
  for (int i = 0; i < 2; ++i) {
    ranks[i].Add(w, Chunk(w.shape, 0, i, 2));
    column = ranks[2 + i].Add(Renamed(w, "head"), Chunk(w.shape, 1, i, 2));
  }
  ranks[1].state.model.ties = {{{"embed", "head"}}};
  ASSERT_OK(Save("a", ranks));
  ExpectStored("a", {w});

  column[9000] ^= 64;
  ExpectRefused(ranks,
                Fails(ErrorKind::kMismatch, "'embed' on ranks 0, 1", "'head' on ranks 2, 3"));
}

TEST_F(TiesTest, NamesMayFillEachOthersGaps) {
  const Whole w = Make("a", {4, 2});
  std::vector<Holding> ranks(2);
  ranks[0].Add(w, Rows(w.shape, 0, 2));
  ranks[1].Add(Renamed(w, "b"), Rows(w.shape, 2, 4));
  ranks[0].state.model.ties = {{{"b", "a"}}};
  ASSERT_OK(Save("a", ranks));
  ExpectStored("a", {Renamed(w, "b")});
}

TEST_F(TiesTest, GroupsThatShareANameAreJoinedAndTheStrongestClaimIsKept) {
  const Whole w = Make("a", {3});
  std::vector<Holding> ranks(2);
  ranks[0].Add(w);
  AddAlias(ranks[0], "b");
  ranks[1].Add(Renamed(w, "b"));
  AddAlias(ranks[1], "c");
  EXPECT_THAT(Must(Save("found", ranks)).ties[0].names, ElementsAre("a", "b", "c"));
  ranks[0].state.model.ties = {{{"b", "a"}, Tie::Claim::kPreferred}};
  EXPECT_THAT(Must(Save("preferred", ranks)).ties[0].names, ElementsAre("b", "a", "c"));
  ranks[1].state.model.ties = {{{"c", "b"}}};
  EXPECT_THAT(Must(Save("declared", ranks)).ties[0].names, ElementsAre("c", "a", "b"));
}

TEST_F(TiesTest, AnAliasCanGetACopyOfItsOwn) {
  const Whole w = Make("a", {5000});
  std::vector<Holding> ranks(1);
  ranks[0].Add(w);
  AddAlias(ranks[0], "b");
  AddAlias(ranks[0], "c");
  ranks[0].state.model.tensors[1].second.store_copy = true;
  EXPECT_THAT(Must(Save("a", ranks)).ties[0].names, ElementsAre("a", "b", "c"));
  ExpectStored("a", {w, Renamed(w, "b")});
  ExpectLoads("a", {Renamed(w, "b")}, {2});
}

TEST_F(TiesTest, ViewsThatOnlyShareABufferAreNotTied) {
  const Whole buffer = Make("", {40});
  std::vector<Holding> ranks(1);
  std::vector<Whole> expected;
  for (const FlatRange view : {FlatRange{0, 12}, {12, 36}, {36, 40}, {0, 40}}) {
    const int64_t count = view.end - view.begin;
    expected.push_back({"view" + std::to_string(count),
                        DType::kF32,
                        {count},
                        buffer.bytes.substr(4 * view.begin, 4 * count)});
    ranks[0].state.model.Add(expected.back().name,
                             Tensor::Whole(DType::kF32, {count}, &buffer.bytes[4 * view.begin]));
  }
  EXPECT_THAT(Must(Save("a", ranks)).ties, IsEmpty());
  ExpectStored("a", expected);
}

TEST_F(TiesTest, ATieOfUnknownOrUnlikeTensorsIsRefused) {
  std::vector<Holding> ranks(2);
  ranks[0].Add(Make("a", {3}));
  ranks[1].Add(Make("b", {4}));
  ranks[1].state.model.ties = {{{"a", "typo"}}};
  ExpectRefused(ranks, Fails(ErrorKind::kLayout, "'typo'", "no rank gives"));
  ranks[1].state.model.ties = {{{"a", "b"}}};
  ExpectRefused(ranks, Fails(ErrorKind::kLayout, "'a' is F32 [3]", "'b', which is F32 [4]"));
}

TEST_F(TiesTest, LoadingFillsAndReportsATieThatTheDestinationHasSplit) {
  const Whole w = Make("a", {3});
  std::vector<Holding> ranks(1);
  ranks[0].Add(w);
  AddAlias(ranks[0], "b");
  ASSERT_OK(Save("a", ranks));
  EXPECT_THAT(Must(Load("a", ranks)).split_ties, IsEmpty());

  std::vector<Holding> split = Destinations(1);
  split[0].Add(w);
  split[0].Add(Renamed(w, "b"));
  const Loaded loaded = Must(Load("a", split));
  ASSERT_EQ(loaded.split_ties.size(), 1);
  EXPECT_THAT(loaded.split_ties[0].names, ElementsAre("a", "b"));
  EXPECT_TRUE(split[0].IsLoaded());
}

TEST_F(TiesTest, ADestinationMayTieOnlyWhatIsStoredEqual) {
  const Whole w = Make("a", {3});
  ASSERT_OK(SaveWhole("different", {w, Make("b", {3})}));
  ASSERT_OK(SaveWhole("equal", {w, Renamed(w, "b")}));
  ASSERT_OK(SaveWhole("second_only", {Renamed(w, "b")}));
  std::vector<Holding> tied = Destinations(1);
  tied[0].Add(w);
  AddAlias(tied[0], "b");
  EXPECT_THAT(Load("different", tied),
              Fails(ErrorKind::kMismatch, "'a'", "'b'", "different values"));
  EXPECT_TRUE(tied[0].IsUntouched());
  for (const char* name : {"equal", "second_only"}) {
    tied[0].Scribble();
    ASSERT_OK(Load(name, tied));
    EXPECT_TRUE(tied[0].IsLoaded());
  }
}

TEST_F(ReplicasTest, OneDifferentBitIsRefusedWhereverItIs) {
  const Whole w = Make("w", {100, 100});
  std::vector<Holding> ranks(3);
  ranks[0].Add(w);
  char* odd = ranks[1].Add(w);
  ranks[2].Add(w);
  for (const int byte : {0, 8191, 20000, 39999}) {
    odd[byte] ^= 1;
    ExpectRefused(ranks,
                  Fails(ErrorKind::kMismatch, "replicas of tensor 'w'", "ranks 0, 2 and rank 1"));
    odd[byte] ^= 1;
  }
}

TEST_F(ReplicasTest, IdenticalNaNsAreEqual) {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const Whole w{"w", DType::kF32, {1}, std::string(reinterpret_cast<const char*>(&nan), 4)};
  std::vector<Holding> ranks(2);
  for (Holding& rank : ranks) {
    rank.Add(w);
    rank.state.values = Value::Dict({{"loss", Value::Float(NAN)}});
  }
  ASSERT_OK(Save("a", ranks));
  ExpectStored("a", {w});
}

TEST_F(ReplicasTest, WhatMayDifferComesWholeFromTheLowestRank) {
  const Whole lowest = Make("running_mean", {9000});
  std::vector<Holding> ranks(3);
  ranks[1].Add(lowest);
  ranks[2].Add(Make("running_mean", {9000}));
  ranks[2].state.model.tensors[0].second.may_differ = true;
  ASSERT_OK(Save("a", ranks));
  ExpectStored("a", {lowest});
}

TEST_F(ReplicasTest, TheHoldersShareTheSendingAndEachByteTravelsOnce) {
  const Whole w = Make("w", {6 * 8192L}, DType::kU8);
  std::vector<Holding> ranks(2);
  std::vector<int> reads(2);
  for (int rank = 0; rank < 2; ++rank) {
    ranks[rank].Add(w, {All(w.shape)}, nullptr, [&, rank](int64_t) {
      ++reads[rank];
      return absl::OkStatus();
    });
  }
  ASSERT_OK(Save("a", ranks));
  // With the header there are seven windows, and each rank reads once more for its digest.
  EXPECT_THAT(reads, ElementsAre(4 + 1, 3 + 1));
}

TEST_F(ReplicasTest, UnmarkedStateThatDiffersIsRefusedNamingPerRank) {
  std::vector<Holding> ranks(2);
  for (int rank = 0; rank < 2; ++rank) {
    ranks[rank].state.values = Value::Dict({{"data", Value::Dict({{"cursor", Value::Int(rank)}})}});
  }
  ExpectRefused(ranks,
                Fails(ErrorKind::kMismatch, "['data']['cursor']", "rank 0 and rank 1", "PerRank"));
  for (Holding& rank : ranks) {
    rank.state.values = {};
    rank.Add(Make("rng", {16}, DType::kU8), {All({16})}, &rank.state.tensors);
  }
  ExpectRefused(ranks, Fails(ErrorKind::kMismatch, "'rng'", "PerRank"));
}

TEST_F(ReplicasTest, MarkedStateComesBackToEachRankUnlessTheKeysChange) {
  const auto own = [](int rank, int64_t cursor,
                      Value::OnResize on_resize = Value::OnResize::kError) {
    return State{.values =
                     Value::Dict({{"data", Value::PerRank(rank, Value::Int(cursor), on_resize)}})};
  };
  RunJob(3, [&](int rank, Checkpointer& checkpointer) {
    ASSERT_OK(checkpointer.Save("a", own(rank, 100 + rank)));
    EXPECT_EQ(Must(checkpointer.Load("a", own(rank, 0))).values, own(rank, 100 + rank).values);
  });
  for (const int world_size : {2, 4}) {
    RunJob(world_size, [&](int rank, Checkpointer& checkpointer) {
      EXPECT_THAT(checkpointer.Load("a", own(rank, 7)),
                  Fails(ErrorKind::kLayout, "['data']", "3 keys"));
      const Loaded kept = Must(checkpointer.Load("a", own(rank, 7, Value::OnResize::kKeep)));
      EXPECT_EQ(kept.values, own(rank, 7).values);
      EXPECT_THAT(kept.resized, ElementsAre(Value::Path{"data"}));
    });
  }
  const Checkpoint checkpoint = Must(Client().Open("a"));
  EXPECT_EQ(checkpoint.values().Find("data")->entries().size(), 3);
  EXPECT_EQ(Must(checkpoint.ReadPerRank({"data"}, 2)), Value::Int(102));
  EXPECT_THAT(checkpoint.ReadPerRank({"data"}, 3), Fails(Code::kNotFound, "['data']"));
}

}  // namespace
}  // namespace tiepoint::testing
