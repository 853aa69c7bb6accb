// Replicas that differ, and plain values that are each rank's own, through a real server.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/service_fixture.h"

namespace tiepoint::testing {
namespace {

using Drift = Tensor::Drift;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using DriftTest = ServiceTest;

void Allow(std::vector<Holding>& ranks, Drift drift = Drift::kAllowed) {
  for (Holding& rank : ranks) {
    for (auto& [name, tensor] : rank.state.model.tensors) tensor.drift = drift;
  }
}

Whole Changed(Whole whole, size_t byte = 0) {
  whole.bytes[byte] ^= 1;
  return whole;
}

Whole Renamed(Whole whole, const std::string& name) {
  whole.name = name;
  return whole;
}

bool AllLoaded(const std::vector<Holding>& ranks) {
  return std::ranges::all_of(ranks, &Holding::IsLoaded);
}

TEST_F(DriftTest, RandomPiecesComeBackToEachRankAndOtherwiseAsTheLowestHadThem) {
  for (int round = 0; round < 25; ++round) {
    const int world_size = static_cast<int>(random_.Between(2, 5));
    job_options_.connect.transport = round % 2 == 0 ? Transport::kAuto : Transport::kGrpc;
    std::vector<Holding> ranks(world_size);
    std::vector<Holding> same = Destinations(world_size);
    std::vector<Holding> more = Destinations(world_size + 1);
    for (const DType dtype : {DType::kU8, DType::kBF16, DType::kF64}) {
      Shape shape(random_.Between(0, 3));
      for (int64_t& length : shape) length = random_.Between(1, 30);
      const std::string name(DTypeName(dtype));
      const std::vector<Whole> variants = {Make(name, shape, dtype), Make(name, shape, dtype),
                                           Make(name, shape, dtype)};
      for (const Piece& piece : CutAtRandom(random_, shape)) {
        const Whole* lowest = nullptr;
        for (int rank = 0; rank < world_size; ++rank) {
          if (random_.OneIn(3) && (lowest != nullptr || rank + 1 < world_size)) continue;
          const Whole& own = variants[random_.Between(0, 2)];
          if (lowest == nullptr) lowest = &own;
          Piece strided = piece;
          StrideAtRandom(random_, strided);
          ranks[rank].Add(own, strided);
          same[rank].Add(own, piece);
          more[rank].Add(*lowest, piece);
        }
      }
    }
    Allow(ranks, Drift::kExpected);
    const std::string name = absl::StrCat("round-", round);
    ASSERT_OK(Save(name, ranks, {.max_file_size = random_.Between(1, 50'000)}));
    ASSERT_OK(Client().Verify(name));
    EXPECT_THAT(Must(Load(name, same)).unused_state, IsEmpty());
    ASSERT_TRUE(AllLoaded(same)) << name;
    ASSERT_OK(Load(name, more));
    ASSERT_TRUE(AllLoaded(more)) << name;
  }
}

TEST_F(DriftTest, EachDistinctCopyIsStoredOnceAndOneWarningNamesTheTensor) {
  const Whole w = Make("w", {9000}, DType::kU8);
  const Whole equal = Make("equal", {50}, DType::kU8);
  std::vector<Holding> ranks(4);
  for (int rank = 0; rank < 4; ++rank) {
    ranks[rank].Add(rank % 2 == 0 ? w : Changed(w, 8999));
    ranks[rank].Add(equal);
  }
  Allow(ranks);
  RunJob(4, [&](int rank, Checkpointer& checkpointer) {
    for (const char* name : {"a", "b"}) ASSERT_OK(checkpointer.Save(name, ranks[rank].state));
  });
  EXPECT_THAT(TakeWarnings(), ElementsAre(HasSubstr("replicas of 'w' differ")));
  ExpectStored("b", {w, equal});
  const std::string copies = PathOf("b/state/rank_copies.safetensors");
  EXPECT_EQ(std::filesystem::file_size(copies), 4096 + 9000);
  const Checkpoint checkpoint = Must(Client().Open("b"));
  EXPECT_EQ(checkpoint.tensors().size(), 2);
  EXPECT_TRUE(checkpoint.Find("", "w")->differs);
  EXPECT_FALSE(checkpoint.Find("", "equal")->differs);
  EXPECT_FALSE(Must(Client().LatestWithState()).has_value());

  std::fstream(copies, std::ios::in | std::ios::out).seekp(5000).write("damage", 6);
  EXPECT_THAT(Client().Verify("b"), Fails(Code::kDataLoss, "copies of tensor 'w'"));
}

TEST_F(DriftTest, OnlyADriftThatNothingForetoldCostsASecondPass) {
  server_options_.window_size = 1 << 20;
  Restart();
  const Whole large = Make("large", {3 << 20}, DType::kU8);
  const Whole small = Make("small", {8}, DType::kU8);
  const Whole witness = Make("witness", {8}, DType::kU8);
  std::vector<Holding> ranks(2);
  ranks[0].Add(large);
  ranks[0].Add(small);
  char* of_large = ranks[1].Add(large);
  char* of_small = ranks[1].Add(Changed(small));
  Allow(ranks, Drift::kExpected);
  // One rank has it, so it is read once in each pass.
  std::atomic<int> reads = 0;
  ranks[0].Add(witness, {All(witness.shape)}, nullptr, [&](int64_t) {
    ++reads;
    return absl::OkStatus();
  });
  std::vector<int> passes;
  RunJob(2, [&](int rank, Checkpointer& checkpointer) {
    const auto save = [&](const char* name, char* changed) {
      if (rank == 1 && changed != nullptr) *changed ^= 1;
      ASSERT_OK(checkpointer.Save(name, ranks[rank].state));
      if (rank == 0) passes.push_back(reads.exchange(0));
    };
    save("small", nullptr);
    save("both", of_large + 12345);
    save("large", of_small);
    save("none", of_large + 12345);
    save("still none", nullptr);
  });
  EXPECT_THAT(passes, ElementsAre(1, 2, 1, 1, 1));
  ExpectNoLeftovers();
  ExpectStored("both", {large, small, witness});
  std::vector<Holding> own = Destinations(2);
  own[0].Add(large);
  own[1].Add(Changed(large, 12345));
  ASSERT_OK(Load("both", own, {.strict = false}));
  EXPECT_TRUE(AllLoaded(own));
  EXPECT_FALSE(std::filesystem::exists(PathOf("none/state/rank_copies.safetensors")));
}

TEST_F(DriftTest, TiedStagesMayDriftAcrossReplicasButNotApart) {
  const Whole embed = Make("embed", {6, 4});
  const Whole head = Renamed(embed, "head");
  std::vector<Holding> ranks(4);
  std::vector<Holding> own = Destinations(4);
  char* first_head = nullptr;
  for (int rank = 0; rank < 4; ++rank) {
    const Whole& tensor = rank < 2 ? embed : head;
    char* bytes = ranks[rank].Add(rank % 2 == 0 ? tensor : Changed(tensor));
    own[rank].Add(rank % 2 == 0 ? tensor : Changed(tensor));
    if (rank == 2) first_head = bytes;
    ranks[rank].state.model.ties = {{{"embed", "head"}}};
  }
  Allow(ranks);
  ASSERT_OK(Save("a", ranks));
  ExpectStored("a", {embed});
  ASSERT_OK(Load("a", own));
  EXPECT_TRUE(AllLoaded(own));

  first_head[9] ^= 1;
  ExpectRefused(ranks, Fails(ErrorKind::kMismatch, "'embed' on rank 0", "'head' on rank 2"));
}

TEST_F(DriftTest, ATiedCopyThatIsCutInAnotherWayMayDriftToo) {
  const Whole embed = Make("embed", {6, 4}, DType::kU8);
  const Whole head = Renamed(embed, "head");
  std::vector<Holding> ranks(4);
  std::vector<Holding> own = Destinations(4);
  for (std::vector<Holding>* job : {&ranks, &own}) {
    (*job)[0].Add(embed);
    (*job)[1].Add(head, Chunk(head.shape, 1, 0, 2));
    (*job)[2].Add(head, Chunk(head.shape, 1, 1, 2));
    (*job)[3].Add(Changed(head, 23), Chunk(head.shape, 1, 1, 2));
  }
  ranks[0].state.model.ties = {{{"embed", "head"}}};
  Allow(ranks);
  ASSERT_OK(Save("a", ranks));
  ASSERT_OK(Load("a", own));
  EXPECT_TRUE(AllLoaded(own));
}

TEST_F(DriftTest, CopiesOnMoreRanksThanOneGroupOfReplicasMustBeEqual) {
  std::vector<Holding> ranks(4);
  for (Holding& rank : ranks) {
    rank.Add(Make("w", {5}));
    rank.state.model.tensors[0].second.replica_group = 2;
  }
  Allow(ranks);
  ExpectRefused(ranks, Fails(ErrorKind::kMismatch, "'w'", "how it is sharded"));
  ranks[0] = ranks[1] = Holding();
  EXPECT_OK(Save("a", ranks));
}

TEST_F(DriftTest, OwnValuesAreStoredPlainlyUnlessTheRanksDiffer) {
  const auto entry = [](int count) {
    return Value::Dict({{absl::StrCat("key", count), Value::Int(count)}}).WithTag("tag");
  };
  RunJob(4, [&](int rank, Checkpointer& checkpointer) {
    Value::Entries entries = {{"equal", entry(7).AsOwn()}, {"mixed", entry(rank / 2).AsOwn()}};
    if (rank >= 2) entries.emplace_back("some", entry(rank).AsOwn());
    if (rank == 3) entries.emplace_back("one", Value::List({entry(1).AsOwn()}).AsOwn());
    entries.emplace_back("keyed", Value::List({Value::PerRank(rank, entry(rank))}).AsOwn());
    ASSERT_OK(checkpointer.Save("a", {.values = Value::Dict(entries)}));
  });
  const Checkpoint checkpoint = Must(Client().Open("a"));
  EXPECT_EQ(*checkpoint.values().Find("equal"), entry(7));
  EXPECT_EQ(*checkpoint.values().Find("one"), Value::List({entry(1)}));
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_EQ(Must(checkpoint.ReadPerRank({"mixed"}, rank)), entry(rank / 2));
    EXPECT_EQ(Must(checkpoint.ReadPerRank({"keyed", 0}, rank)), entry(rank));
    EXPECT_EQ(checkpoint.ReadPerRank({"some"}, rank).ok(), rank >= 2);
  }
}

TEST_F(DriftTest, OwnValuesHaveTheSameBytesAsPlainOnesAndCheckTheirReferences) {
  const Value node = Value::Dict({{"lr", Value::Float(0.5)}, {"none", Value()}});
  RunJob(2, [&](int rank, Checkpointer& checkpointer) {
    const auto save = [&](const char* name, const Value& value) {
      return checkpointer.Save(name, {.values = Value::Dict({{"x", value}})}).status();
    };
    ASSERT_OK(save("plain", node));
    ASSERT_OK(save("own", Value(node).AsOwn()));
    EXPECT_THAT(save("dangling", Value::TensorRef("t").AsOwn()), Fails(ErrorKind::kLayout, "'t'"));
    EXPECT_THAT(save("half", rank == 0 ? Value().AsOwn() : Value::Int(1)),
                Fails(ErrorKind::kMismatch, "['x']"));
  });
  EXPECT_EQ(FilesIn(PathOf("own/state")), FilesIn(PathOf("plain/state")));
}

}  // namespace
}  // namespace tiepoint::testing
