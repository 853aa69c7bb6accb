// All that a checkpoint holds beside one model, and the rules of loading and asynchronous saving.

#include <filesystem>
#include <string>
#include <vector>

#include "absl/synchronization/notification.h"
#include "tests/support/service_fixture.h"

namespace tiepoint::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pair;
using StateTest = ServiceTest;
using LoadTest = ServiceTest;
using AsyncTest = ServiceTest;

TEST_F(StateTest, PartsStateValuesAndFilesAreOneCommit) {
  const Whole w = Make("w", {8, 3});
  const Whole ema = Make("w", {8, 3});
  const Whole moment = Make("w/exp_avg", {8, 3});
  const auto hold = [&](std::vector<Holding>& ranks) {
    const int world_size = static_cast<int>(ranks.size());
    for (int rank = 0; rank < world_size; ++rank) {
      const Piece rows{Chunk(w.shape, 0, rank, world_size)};
      ranks[rank].Add(w, rows);
      ranks[rank].Add(ema, rows, &ranks[rank].state.parts["ema"]);
      ranks[rank].Add(moment, rows, &ranks[rank].state.tensors);
    }
  };
  const Value shared = Value::List({Value(), Value::Bool(true), Value::Int(-5), Value::Float(0.5),
                                    Value::String("é"), Value::Bytes(std::string("\0\xff", 2)),
                                    Value::TensorRef(moment.name)})
                           .WithTag("tuple");
  std::vector<Holding> ranks(2);
  hold(ranks);
  ranks[0].state.values = Value::Dict({{"shared", shared}, {0, Value::Int(1)}});
  ranks[1].state.values = Value::Dict({{"0", Value::Int(2)}, {"shared", shared}});
  const std::string tokenizer = random_.Bytes(5 << 20);
  ranks[0].state.files = {{"config.json", "{}"}, {"empty", ""}};
  ranks[1].state.files = {{"config.json", "{}"}, {"ema/extra/tokenizer.json", tokenizer}};
  ranks[1].state.parts["ema"].file_stem = "adapter_model";

  const Info info = Must(Save("a", ranks, {.step = 7, .metrics = {{"loss", 0.25}}}));
  EXPECT_EQ(info.path, PathOf("a"));
  EXPECT_EQ(info.step, 7);
  EXPECT_THAT(info.metrics, ElementsAre(Pair("loss", 0.25)));
  EXPECT_THAT(info.parts, ElementsAre("ema"));
  EXPECT_THAT(NamesIn(info.path), ElementsAre("config.json", "ema", "empty", "model.safetensors",
                                              "state", "tiepoint.json"));
  EXPECT_THAT(NamesIn(info.path + "/ema"), ElementsAre("adapter_model.safetensors", "extra"));
  ExpectStored("a", {w});
  ExpectStored("a/ema", {ema});
  ExpectStored("a/state", {moment});

  job_options_.connect.transport = Transport::kGrpc;
  std::vector<Holding> loading = Destinations(3);
  hold(loading);
  EXPECT_EQ(Must(Load("latest", loading)).values,
            Value::Dict({{"shared", shared}, {0, Value::Int(1)}, {"0", Value::Int(2)}}));
  for (const Holding& rank : loading) EXPECT_TRUE(rank.IsLoaded());
  EXPECT_TRUE(Must(Must(Client().Open("a")).ReadFile("ema/extra/tokenizer.json")) == tokenizer);
}

TEST_F(StateTest, ALargeModelGetsNumberedFilesAndAnIndex) {
  ASSERT_OK(
      SaveWhole("a", {Make("x", {10}), Make("y", {30}), Make("z", {1})}, {.max_file_size = 124}));
  EXPECT_THAT(NamesIn(PathOf("a")),
              ElementsAre("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors",
                          "model.safetensors.index.json", "state", "tiepoint.json"));
  const std::string index = ReadBytes(PathOf("a/model.safetensors.index.json"));
  EXPECT_THAT(index, HasSubstr(R"("total_size": 164)"));
  EXPECT_THAT(index, HasSubstr(R"("z": "model-00002-of-00002.safetensors")"));
}

TEST_F(StateTest, TensorNamesAreOnlyText) {
  const std::vector<Whole> tensors = {Make("../../x", {1}), Make("", {1}),
                                      Make("a\"\\\n\x1b[2J é", {1})};
  ASSERT_OK(SaveWhole("é with spaces", tensors));
  ExpectStored("é with spaces", tensors);
  ExpectLoads("é with spaces", tensors, {1});
  EXPECT_THAT(SaveWhole("b", {Make("\xff", {1})}),
              Fails(Code::kInvalidArgument, "'\\xff'", "UTF-8"));
  EXPECT_THAT(SaveWhole("b", {Make("__metadata__", {1})}),
              Fails(Code::kInvalidArgument, "__metadata__"));
}

TEST_F(StateTest, NoNameLeavesTheRootOrShadowsOurFiles) {
  for (const std::string name :
       {"../out", "a/b", "/tmp/x", "..", ".hidden", "latest", "", "a\nb"}) {
    EXPECT_THAT(Save(name, std::vector<Holding>(2)),
                Fails(Code::kInvalidArgument, "checkpoint name"))
        << name;
    EXPECT_THAT(Checkpointer::Join(Daemon() + "/" + name + "/"),
                Fails(Code::kInvalidArgument, "run"))
        << name;
    std::vector<Holding> ranks(2);
    ranks[1].state.parts[name];
    ExpectRefused(ranks, Fails(Code::kInvalidArgument, "part name"));
  }
  for (const std::string path :
       {"../out", "/etc/x", "a//b", "a/../b", "tiepoint.json", "state/x", "state", "ema",
        "model.safetensors", "model.safetensors.index.json", "ema/model.safetensors",
        "model-00001-of-00002.safetensors", "model.safetensors/x"}) {
    std::vector<Holding> ranks(2);
    ranks[0].state.parts["ema"];
    ranks[1].state.files[path] = "x";
    ExpectRefused(ranks, Fails(Code::kInvalidArgument, path));
  }
  EXPECT_THAT(NamesIn(root_.path()), ElementsAre("run"));
}

TEST_F(StateTest, BadValuesAndFilesAreRefusedByPath) {
  std::vector<Holding> ranks(2);
  ranks[1].state.values = Value::Dict({{"m", Value::TensorRef("absent")}});
  ExpectRefused(ranks, Fails(ErrorKind::kLayout, "['m']", "'absent'"));
  ranks[1].state.values = Value::Int(1);
  ExpectRefused(ranks, Fails(Code::kInvalidArgument, "rank 1", "dict"));
  for (int depth = 0; depth < 64; ++depth)
    ranks[1].state.values = Value::Dict({{"deep", ranks[1].state.values}});
  ASSERT_OK(Save("deepest", ranks));
  EXPECT_EQ(Must(Client().Open("deepest")).values(), ranks[1].state.values);
  ranks[1].state.values = Value::Dict({{"deep", ranks[1].state.values}});
  ExpectRefused(ranks, Fails(Code::kResourceExhausted, "['deep']", "64"));
  ranks[1].state = {.files = {{"config.json", "a"}}};
  ranks[0].state = {.files = {{"config.json", "b"}}};
  ExpectRefused(ranks, Fails(ErrorKind::kMismatch, "attached file 'config.json'"));
}

TEST_F(StateTest, ADeclarationMayBeLargerThanAMessage) {
  std::vector<Holding> ranks(1);
  ranks[0].state.values = Value::Dict({{"blob", Value::Bytes(std::string(70 << 20, 'x'))}});
  ASSERT_OK(Save("a", ranks));
  job_options_.connect.transport = Transport::kGrpc;
  EXPECT_TRUE(Must(Client().Open("a")).values() == ranks[0].state.values);
}

TEST_F(LoadTest, ARefusedLoadChangesNothingOnAnyRank) {
  const Whole a = Make("a", {4});
  const Whole b = Make("b", {4});
  ASSERT_OK(SaveWhole("x", {a, b}));
  const auto expect_refused = [&](const std::vector<Whole>& second_rank, const char* phrase) {
    std::vector<Holding> ranks = Destinations(2);
    ranks[0].Add(a);
    for (const Whole& tensor : second_rank) ranks[1].Add(tensor);
    EXPECT_THAT(Load("x", ranks), Fails(ErrorKind::kLayout, phrase));
    for (const Holding& rank : ranks) EXPECT_TRUE(rank.IsUntouched());
  };
  expect_refused({Make("b", {5})}, "tensor 'b' is F32 [4] in");
  expect_refused({Make("b", {4}, DType::kI32)}, "I32 [4] in the destination");
  expect_refused({b, Make("c", {1})}, "lacks tensor 'c'");
  expect_refused({}, "has tensor 'b', which no rank wants");
}

TEST_F(LoadTest, WithoutStrictItReportsWhatIsMissingAndWhatNoRankWants) {
  const std::vector<Whole> tensors = {Make("a", {4}), Make("b", {4}), Make("c", {4})};
  std::vector<Holding> saving(1);
  for (const Whole& tensor : tensors) saving[0].Add(tensor);
  saving[0].Add(tensors[0], {All({4})}, &saving[0].state.parts["not_asked_for"]);
  saving[0].Add(tensors[0], {All({4})}, &saving[0].state.tensors);
  ASSERT_OK(Save("x", saving));
  std::vector<Holding> ranks = Destinations(2);
  ranks[0].Add(Make("new", {1}));
  ranks[1].Add(tensors[0]);
  ranks[1].state.model.Add("b", {DType::kF32, {4}});
  const Loaded loaded = Must(Load("x", ranks, {.strict = false}));
  EXPECT_THAT(loaded.missing, ElementsAre(TensorName{"", "new"}));
  EXPECT_THAT(loaded.unexpected, ElementsAre(TensorName{"", "c"}));
  EXPECT_THAT(loaded.unused_state, ElementsAre("a"));
  EXPECT_TRUE(ranks[0].IsUntouched());
  EXPECT_TRUE(ranks[1].IsLoaded());
}

TEST_F(LoadTest, LatestIsTheLastCommitAndNotTheHighestStep) {
  RunJob(2, [&](int, Checkpointer& checkpointer) {
    EXPECT_FALSE(Must(checkpointer.Latest()).has_value());
    EXPECT_THAT(checkpointer.Load("latest", {}), Fails(Code::kNotFound, "no checkpoint"));
    ASSERT_OK(checkpointer.Save("z", {}, {.step = 900}));
    ASSERT_OK(checkpointer.Save("a", {}, {.step = 100}));
    EXPECT_EQ(Must(checkpointer.Latest()).value_or(Info{}).name, "a");
    EXPECT_THAT(checkpointer.Load("b", {}), Fails(Code::kNotFound, "'b'"));
  });
  EXPECT_THAT(Listed(), ElementsAre("z", "a"));
}

TEST_F(LoadTest, ACopiedFolderStandsAloneWithoutAServer) {
  const Whole w = Make("w", {50, 70});
  ASSERT_OK(SaveWhole("a", {w}));
  server_.reset();
  const TempFolder elsewhere;
  std::filesystem::rename(PathOf("a"), elsewhere / "renamed");
  const RunClient run = Must(RunClient::Connect(elsewhere.path()));
  Holding rank(Holding::kDestination);
  rank.Add(w, Chunk(w.shape, 1, 1, 3));
  ASSERT_OK(Must(run.Open("latest")).Read(rank.state));
  EXPECT_TRUE(rank.IsLoaded());
  EXPECT_OK(run.Verify("renamed"));
  EXPECT_THAT(NamesIn(elsewhere.path()), ElementsAre("renamed"));
}

TEST_F(LoadTest, ALoneReaderJudgesNamesAsAJobDoes) {
  const Whole w = Make("w", {4});
  ASSERT_OK(SaveWhole("a", {w, Make("other", {2})}));
  const Checkpoint checkpoint = Must(Client().Open("a"));
  Holding rank(Holding::kDestination);
  rank.Add(w);
  EXPECT_THAT(checkpoint.Load(rank.state), Fails(ErrorKind::kLayout, "other"));
  EXPECT_TRUE(rank.IsUntouched());
  EXPECT_THAT(Must(checkpoint.Load(rank.state, {.strict = false})).unexpected,
              ElementsAre(TensorName{"", "other"}));
  EXPECT_TRUE(rank.IsLoaded());
}

TEST_F(LoadTest, AnOpenCheckpointThatIsReplacedGivesNotFoundAndNoMixedBytes) {
  for (const Transport transport : {Transport::kAuto, Transport::kGrpc}) {
    job_options_.connect.transport = transport;
    const Whole w = Make("w", {100}, DType::kI32);
    ASSERT_OK(SaveWhole("a", {w}, {.overwrite = true}));
    const Checkpoint checkpoint = Must(Client().Open("a"));
    ASSERT_OK(SaveWhole("a", {Make("w", {100}, DType::kI32)}, {.overwrite = true}));
    Holding rank(Holding::kDestination);
    rank.Add(w);
    EXPECT_THAT(checkpoint.Read(rank.state), Fails(Code::kNotFound, "deleted or replaced"));
    EXPECT_TRUE(rank.IsUntouched());
  }
}

TEST_F(AsyncTest, EachCheckpointHoldsItsOwnMoment) {
  std::vector<std::vector<Whole>> moments = {
      {Make("w", {9000})}, {Make("w", {9000})}, {Make("w", {9000}), Make("new", {})}};
  RunJob(2, [&](int rank, Checkpointer& checkpointer) {
    for (int step = 0; step < 3; ++step) {
      Holding holding;
      holding.Add(moments[step][0], Chunk({9000}, 0, rank, 2));
      if (step == 2) holding.Add(moments[step][1]);
      holding.state.values = Value::Dict({{"step", Value::Int(step)}});
      holding.state.files["step"] = std::to_string(step);
      ASSERT_OK(checkpointer.SaveAsync(std::to_string(step), holding.state));
      holding.Scribble();
      holding.state.files["step"][0] = '?';
    }
  });
  EXPECT_THAT(Listed(), ElementsAre("0", "1", "2"));
  for (int step = 0; step < 3; ++step) {
    ExpectStored(std::to_string(step), moments[step]);
    const Checkpoint checkpoint = Must(Client().Open(std::to_string(step)));
    EXPECT_EQ(*checkpoint.values().Find("step"), Value::Int(step));
    EXPECT_EQ(Must(checkpoint.ReadFile("step")), std::to_string(step));
  }
}

TEST_F(AsyncTest, AFailureThatNobodyCollectedIsReportedOnceAndCostsNoLaterSave) {
  const auto checkpointer = Must(Checkpointer::Join(Target()));
  int64_t half = 0;
  State gap;
  gap.model.Add("w", Tensor::Shard(DType::kI64, {2}, {{0}, {1}}, Memory(&half)));
  const auto fail_in_background = [&] { return Must(checkpointer->SaveAsync("gap", gap)); };
  const auto reports_it = Fails(Code::kInvalidArgument, "asynchronous save of 'gap' failed");

  fail_in_background();
  EXPECT_THAT(checkpointer->Wait(), reports_it);
  EXPECT_OK(checkpointer->Wait());
  EXPECT_THAT(fail_in_background().Wait(), Fails(Code::kInvalidArgument, "'w'"));
  EXPECT_OK(checkpointer->Wait());
  fail_in_background();
  EXPECT_THAT(checkpointer->Save("sync", {}), reports_it);
  fail_in_background();
  EXPECT_THAT(checkpointer->SaveAsync("async", {}), reports_it);
  EXPECT_OK(checkpointer->Wait());
  fail_in_background();
  EXPECT_THAT(checkpointer->Close(), reports_it);
  EXPECT_THAT(checkpointer->Save("late", {}), Fails(Code::kFailedPrecondition, "closed"));
  EXPECT_THAT(Listed(), ElementsAre("sync", "async"));
}

TEST_F(AsyncTest, ItReturnsBeforeTheOtherRanksComeAndCanBeCancelled) {
  absl::Notification cancelled;
  RunJob(2, [&](int rank, Checkpointer& checkpointer) {
    if (rank == 0) {
      const PendingSave pending = Must(checkpointer.SaveAsync("a", {}));
      EXPECT_FALSE(pending.Done());
      pending.Cancel();
      EXPECT_THAT(pending.Wait(), Fails(Code::kCancelled));
      cancelled.Notify();
    } else {
      cancelled.WaitForNotification();
      EXPECT_THAT(checkpointer.Save("a", {}), Fails(Code::kAborted, "rank 0 was interrupted"));
    }
  });
  EXPECT_THAT(Listed(), IsEmpty());
}

}  // namespace
}  // namespace tiepoint::testing
