// Ways to cut a tensor, right and wrong, through a real server.

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/service_fixture.h"

namespace tiepoint::testing {
namespace {

using GeometryTest = ServiceTest;

TEST_F(GeometryTest, AnEmptyPieceThatClaimsRowZeroAndArrivesFirstIsHarmless) {
  const Whole w = Make("w", {5, 3});
  std::vector<Holding> ranks(4);
  for (int rank = 0; rank < 3; ++rank) ranks[rank].Add(w, Chunk(w.shape, 0, rank, 4));
  ranks[3].Add(w, Rows(w.shape, 0, 0));
  RunJob(4, [&](int rank, Checkpointer& checkpointer) {
    if (rank != 3) absl::SleepFor(absl::Milliseconds(100));
    EXPECT_OK(checkpointer.Save("a", ranks[rank].state));
  });
  ExpectStored("a", {w});
  ExpectLoads("a", {w}, {1, 3, 7});
}

TEST_F(GeometryTest, RanksThatClaimDifferentShapesAreRefused) {
  std::vector<Holding> ranks(3);
  ranks[0].Add(Make("w", {9, 2}), Rows({9, 2}, 0, 3));
  ranks[1].Add(Make("w", {9, 2}), Rows({9, 2}, 3, 6));
  ranks[2].Add(Make("w", {3, 2}), Rows({3, 2}, 2, 3));
  ExpectRefused(
      ranks, Fails(ErrorKind::kLayout, "'w'", "F32 [9, 2] on ranks 0, 1", "F32 [3, 2] on rank 2"));
}

TEST_F(GeometryTest, RanksThatClaimDifferentDTypesAreRefused) {
  std::vector<Holding> ranks(2);
  ranks[0].Add(Make("w", {2}, DType::kF16), Rows({2}, 0, 1));
  ranks[1].Add(Make("w", {2}, DType::kBF16), Rows({2}, 1, 2));
  ExpectRefused(ranks, Fails(ErrorKind::kLayout, "'w'", "F16 [2] on rank 0", "BF16 [2] on rank 1"));
}

TEST_F(GeometryTest, RowsThatNobodyDeclaresAreNamed) {
  const Whole w = Make("w", {7, 3});
  std::vector<Holding> ranks(3);
  for (int rank = 0; rank < 2; ++rank) ranks[rank].Add(w, Chunk(w.shape, 0, rank, 3));
  ExpectRefused(ranks, Fails(ErrorKind::kLayout, "'w'", "no rank holds the region [6:7, 0:3]"));
}

TEST_F(GeometryTest, AnOverlapIsNamedEvenWhereAGapMakesTheVolumeRight) {
  const Whole w = Make("w", {6, 2});
  std::vector<Holding> ranks(2);
  ranks[0].Add(w, Rows(w.shape, 0, 3));
  ranks[1].Add(w, Rows(w.shape, 2, 5));
  ExpectRefused(
      ranks, Fails(ErrorKind::kLayout, "'w'", "on rank 0", "on rank 1", "overlap in [2:3, 0:2]"));
}

TEST_F(GeometryTest, APieceOutsideItsTensorFailsEveryRank) {
  const Whole w = Make("w", {4});
  std::vector<Holding> ranks(2);
  ranks[0].Add(w, Rows(w.shape, 0, 2));
  ranks[1].Add(w, Rows(w.shape, 2, 5));
  ExpectRefused(ranks, Fails(ErrorKind::kLayout, "'w'", "[2:5] reaches past the shape [4]"));
}

TEST_F(GeometryTest, ATensorWithoutMemoryIsRefusedByName) {
  std::vector<Holding> ranks(2);
  ranks[1].state.model.Add("meta", Tensor::Whole(DType::kF32, {2}, Memory()));
  ExpectRefused(ranks, Fails(ErrorKind::kLayout, "'meta'", "has no memory"));
  ranks[1].state.model.tensors[0].second.pieces.clear();
  ExpectRefused(ranks, Fails(ErrorKind::kLayout, "'meta'", "no rank holds"));
}

TEST_F(GeometryTest, PaddedFlatBucketsCutInMidRowStoreNoPadding) {
  const std::vector<Whole> tensors = {Make("a", {3, 3}), Make("b", {2, 5})};
  std::vector<Holding> ranks(2);
  for (const Whole& tensor : tensors) {
    ranks[0].AddFlat(tensor, 0, 6);
    ranks[1].AddFlat(tensor, 6, 12);
  }
  ASSERT_OK(Save("a", ranks));
  ExpectStored("a", tensors);

  std::vector<Holding> three = Destinations(3);
  for (int64_t rank = 0; rank < 3; ++rank) {
    for (const Whole& tensor : tensors) three[rank].AddFlat(tensor, 4 * rank, (4 * rank) + 4);
  }
  ASSERT_OK(Load("a", three));
  for (const Holding& rank : three) EXPECT_TRUE(rank.IsLoaded());
}

TEST_F(GeometryTest, SplitParamWithAnEmptyRankAndOneThatHoldsOnlyPadding) {
  const Whole moment = Make("moment", {5, 3});
  std::vector<Holding> ranks(4);
  ranks[0].AddFlat(moment, 0, 8);
  ranks[1].AddFlat(moment, 8, 16);
  ranks[2].AddFlat(moment, 16, 24);
  RunJob(4, [&](int rank, Checkpointer& checkpointer) {
    EXPECT_OK(checkpointer.Save("sync", ranks[rank].state));
    EXPECT_OK(Must(checkpointer.SaveAsync("async", ranks[rank].state)).Wait());
  });
  for (const char* name : {"sync", "async"}) {
    ExpectStored(name, {moment});
    ExpectLoads(name, {moment}, {1, 3, 5});
  }
}

TEST_F(GeometryTest, FusedGateAndUpComeOutInGlobalOrder) {
  const Whole w = Make("gate_up", {8, 2});
  const auto hold = [&](std::vector<Holding>& ranks) {
    const int64_t rows = 4 / std::ssize(ranks);
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      for (const int64_t half : {0, 4}) {
        ranks[rank].Add(w, Rows(w.shape, half + (rank * rows), half + ((rank + 1) * rows)));
      }
    }
  };
  std::vector<Holding> ranks(2);
  hold(ranks);
  ASSERT_OK(Save("a", ranks));
  ExpectStored("a", {w});
  for (const int world_size : {1, 4}) {
    std::vector<Holding> loading = Destinations(world_size);
    hold(loading);
    ASSERT_OK(Load("a", loading));
    for (const Holding& rank : loading) EXPECT_TRUE(rank.IsLoaded());
  }
}

TEST_F(GeometryTest, APaddedVocabularyIsStoredWithoutItsPadding) {
  const Whole w = Make("embedding", {11, 4});
  std::vector<Holding> ranks(2);
  for (int rank = 0; rank < 2; ++rank)
    ranks[rank].Add(w, {.box = Chunk({12, 4}, 0, rank, 2), .padded = true});
  ASSERT_OK(Save("a", ranks));
  ExpectStored("a", {w});

  std::vector<Holding> five = Destinations(5);
  for (int rank = 0; rank < 5; ++rank)
    five[rank].Add(w, {.box = Chunk({15, 4}, 0, rank, 5), .padded = true});
  ASSERT_OK(Load("a", five));
  for (const Holding& rank : five) EXPECT_TRUE(rank.IsLoaded());
}

TEST_F(GeometryTest, ScalarsAndEmptyTensorsSurvive) {
  const std::vector<Whole> tensors = {
      {"scalar", DType::kI64, {}, std::string("\7\0\0\0\0\0\0\0", 8)},
      Make("one", {1}),
      Make("none", {0}),
      Make("no_rows", {0, 4})};
  std::vector<Holding> ranks(2);
  for (Holding& rank : ranks) {
    for (const Whole& tensor : tensors) rank.Add(tensor);
  }
  ASSERT_OK(Save("a", ranks));
  ExpectStored("a", tensors);
  ExpectLoads("a", tensors, {1, 3});
}

TEST_F(GeometryTest, EveryDTypeSplitByColumnIsExact) {
  std::vector<Whole> tensors;
  std::vector<Holding> ranks(3);
  for (const DType dtype : AllDTypes()) {
    if (BitWidth(dtype) < 8) continue;
    tensors.push_back(Make(std::string(DTypeName(dtype)), {4, 3}, dtype));
    for (int rank = 0; rank < 3; ++rank) ranks[rank].Add(tensors.back(), Chunk({4, 3}, 1, rank, 3));
  }
  ASSERT_OK(Save("a", ranks));
  ExpectStored("a", tensors);
  ExpectLoads("a", tensors, {2});
}

TEST_F(GeometryTest, DTypesBelowEightBitsAreCutOnWholeBytes) {
  const std::vector<Whole> tensors = {{"f4", DType::kF4, {2, 4}, "abcd"},
                                      {"f6", DType::kF6E2M3, {2, 8}, "0123456789AB"},
                                      {"odd_rows", DType::kF4, {4, 3}, "uvwxyz"},
                                      {"flat", DType::kF6E3M2, {8}, "ABCDEF"}};
  std::vector<Holding> ranks(2);
  const auto add = [&](int rank, const char* f4, const char* f6, const char* odd,
                       const char* flat) {
    StateDict& model = ranks[rank].state.model;
    model.Add("f4", Tensor::Shard(DType::kF4, {2, 4}, Chunk({2, 4}, 1, rank, 2), f4));
    model.Add("f6", Tensor::Shard(DType::kF6E2M3, {2, 8}, Chunk({2, 8}, 1, rank, 2), f6));
    model.Add("odd_rows", Tensor::Shard(DType::kF4, {4, 3}, Chunk({4, 3}, 0, rank, 2), odd));
    model.Add("flat", Tensor::Flat(DType::kF6E3M2, {8}, {4L * rank, (4L * rank) + 4}, flat));
  };
  add(0, "ac", "012678", "uvw", "ABC");
  add(1, "bd", "3459AB", "xyz", "DEF");
  ASSERT_OK(Save("a", ranks));
  ExpectStored("a", tensors);

  std::string row(2, '?');
  State destination;
  destination.model.Add("f4", Tensor::Shard(DType::kF4, {2, 4}, Rows({2, 4}, 1, 2), row.data()));
  ASSERT_OK(Must(Client().Open("a")).Read(destination));
  EXPECT_EQ(row, "cd");

  ranks[1].state.model.tensors[2].second.pieces[0].box = Rows({4, 3}, 1, 3);
  ExpectRefused(ranks, Fails(ErrorKind::kLayout, "'odd_rows'", "whole byte"));
}

TEST_F(GeometryTest, ATransposedTensorIsStoredRowMajorAndKeepsItsStridesOnLoad) {
  const Whole w = Make("w", {70, 50});
  const Piece transposed{.box = All(w.shape), .strides = {1, 70}};
  std::vector<Holding> source(1);
  source[0].Add(w, transposed);
  ASSERT_OK(Save("a", source));
  ExpectStored("a", {w});

  std::vector<Holding> destination = Destinations(1);
  destination[0].Add(w, transposed);
  ASSERT_OK(Load("a", destination));
  EXPECT_TRUE(destination[0].IsLoaded());
}

TEST_F(GeometryTest, ABroadcastTensorCanBeSavedAndNotLoadedInto) {
  std::string row = "abc";
  std::vector<Holding> ranks(1);
  ranks[0].state.model.Add("w", {DType::kU8, {2, 3}, {{All({2, 3}), row.data(), {0, 1}}}});
  ASSERT_OK(Save("a", ranks));
  ExpectStored("a", {{"w", DType::kU8, {2, 3}, "abcabc"}});
  EXPECT_THAT(Load("a", ranks), Fails(ErrorKind::kLayout, "'w'", "share memory"));
}

TEST_F(GeometryTest, EveryRankMayBeEmpty) {
  const Info info = Must(Save("a", std::vector<Holding>(3)));
  EXPECT_EQ(info.world_size, 3);
  EXPECT_THAT(Listed(), ::testing::ElementsAre("a"));
  EXPECT_OK(Client().Verify("a"));
  ExpectStored("a", {});
  ExpectLoads("a", {}, {2});
}

// Cuts at random, saves, and loads under another cut, over each transport.
class RandomCutTest : public ServiceTest, public ::testing::WithParamInterface<Transport> {
 protected:
  Whole RandomTensor(int number) {
    Shape shape(random_.Between(0, 4));
    const int64_t longest = std::vector<int64_t>{0, 9000, 130, 24, 10}[shape.size()];
    for (int64_t& length : shape)
      length = random_.Between(random_.OneIn(10) ? 0 : 1, random_.OneIn(3) ? 3 : longest);
    DType dtype = DType::kF4;
    while (BitWidth(dtype) < 8)
      dtype = AllDTypes()[random_.Between(0, std::ssize(AllDTypes()) - 1)];
    return Make(absl::StrCat("t", number), shape, dtype);
  }

  void Deal(const Whole& tensor, std::vector<Holding>& ranks) {
    for (const Piece& cut : CutAtRandom(random_, tensor.shape)) {
      for (int64_t copies = random_.OneIn(4) ? 3 : 1; copies > 0; --copies) {
        Holding& rank = ranks[random_.Between(0, std::ssize(ranks) - 1)];
        Piece piece = cut;
        const int64_t form = random_.Between(0, 3);
        if (form == 0) StrideAtRandom(random_, piece);
        rank.Add(tensor, piece, nullptr,
                 form == 1 ? [](int64_t) { return absl::OkStatus(); } : HookedMemory::Hook());
      }
    }
  }
};

TEST_P(RandomCutTest, MatchesTheNaiveModel) {
  job_options_.connect.transport = GetParam();
  for (int round = 0; round < 40 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    const std::string name = absl::StrCat("round-", round);
    std::vector<Whole> stored;
    std::vector<Holding> saving(random_.Between(1, 5));
    std::vector<Holding> loading = Destinations(static_cast<int>(random_.Between(1, 5)));
    for (int number = 0; number < 6; ++number) {
      Whole tensor = stored.emplace_back(RandomTensor(number));
      Deal(tensor, saving);
      if (random_.OneIn(3)) {
        tensor.name += "_alias";
        Deal(tensor, saving);
        saving.back().state.model.ties.push_back({{stored.back().name, tensor.name}});
      }
      Deal(tensor, loading);
    }
    const SaveOptions options{.max_file_size = random_.Between(1, 200'000)};
    RunJob(static_cast<int>(saving.size()), [&](int rank, Checkpointer& checkpointer) {
      if (round % 2 == 0) {
        EXPECT_OK(checkpointer.Save(name, saving[rank].state, options));
      } else {
        EXPECT_OK(checkpointer.SaveAsync(name, saving[rank].state, options));
        saving[rank].Scribble();
      }
    });
    ExpectStored(name, stored);
    EXPECT_OK(Client().Verify(name));
    ASSERT_OK(Load(name, loading));
    for (const Holding& rank : loading) EXPECT_TRUE(rank.IsLoaded());
  }
}

// Large ones also take the loading ranks through their ring.
TEST_P(RandomCutTest, TensorsThatFollowRulesMatchTheNaiveModel) {
  job_options_.connect.transport = GetParam();
  const auto follow = [&](const Whole& tensor, const std::vector<std::vector<Box>>& rule,
                          std::vector<Holding>& ranks) {
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      for (const Box& box : rule[rank]) ranks[rank].Add(tensor, box);
    }
  };
  for (int round = 0; round < 25 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    const std::string name = absl::StrCat("round-", round);
    const auto savers = static_cast<int>(random_.Between(1, 8));
    const auto loaders = static_cast<int>(random_.Between(1, 8));
    std::vector<Whole> stored;
    std::vector<Holding> saving(savers);
    std::vector<Holding> loading = Destinations(loaders);
    for (int rule = 0; rule < 3; ++rule) {
      const Whole model =
          rule == 0 && round % 5 == 0 ? Make("", {131, 150}, DType::kF64) : RandomTensor(rule);
      const auto saved_by = RuleAtRandom(random_, model.shape, savers);
      const auto loaded_by = RuleAtRandom(random_, model.shape, loaders);
      for (int number = 0; number < 3; ++number) {
        stored.push_back(Make(absl::StrCat(number, ".", rule), model.shape, model.dtype));
        // One of a kind now and then breaks the rule.
        random_.OneIn(8) ? Deal(stored.back(), saving) : follow(stored.back(), saved_by, saving);
        follow(stored.back(), loaded_by, loading);
      }
    }
    ASSERT_OK(Save(name, saving, {.max_file_size = random_.Between(1, 400'000)}));
    ExpectStored(name, stored);
    ASSERT_OK(Load(name, loading));
    for (const Holding& rank : loading) EXPECT_TRUE(rank.IsLoaded());
  }
}

INSTANTIATE_TEST_SUITE_P(Transports, RandomCutTest,
                         ::testing::Values(Transport::kAuto, Transport::kGrpc));

}  // namespace
}  // namespace tiepoint::testing
