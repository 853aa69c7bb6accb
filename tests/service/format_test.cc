// A stored checkpoint of each format version must open in every later release.
//
// tests/formats/vN is never changed. For a new version, run the disabled test and add its folder.

#include <cstdlib>
#include <string>
#include <vector>

#include "tests/support/naive.h"
#include "tests/support/service_fixture.h"
#include "tiepoint/client/checkpointer.h"

namespace tiepoint::testing {
namespace {

using ::testing::ElementsAre;

Whole Counting(const std::string& name, DType dtype, const Shape& shape, int first) {
  Whole whole{name, dtype, shape, std::string(Count(shape) * BitWidth(dtype) / 8, '\0')};
  for (char& byte : whole.bytes) byte = static_cast<char>(first++ % 251);
  return whole;
}

// One of everything that the format can hold.
void Describe(Holding& rank) {
  State& state = rank.state;
  rank.Add(Counting("embed", DType::kBF16, {5, 3}, 1));
  state.model.Add("head", state.model.tensors[0].second);
  rank.Add(Counting("scale", DType::kF64, {}, 2));
  rank.Add(Counting("none", DType::kU8, {0, 4}, 3));
  rank.Add(Counting("embed", DType::kF32, {2}, 4), {All({2})}, &state.parts["ema"]);
  rank.Add(Counting("moment", DType::kF32, {5, 3}, 5), {All({5, 3})}, &state.tensors);
  state.values = Value::Dict({
      {"list", Value::List({Value(), Value::Bool(true), Value::Int(-7), Value::Float(0.1)})
                   .WithTag("tuple")},
      {3, Value::Dict({{"text", Value::String("é")}, {"bytes", Value::Bytes("\xff")}})},
      {"moment", Value::TensorRef("moment")},
      {"cursor", Value::PerRank(0, Value::Int(12))},
  });
  state.files["config.json"] = "{}\n";
}

TEST(FormatTest, DISABLED_WriteTheCurrentVersion) {
  Holding rank;
  Describe(rank);
  EXPECT_OK(Must(Checkpointer::Join(std::getenv("TEST_UNDECLARED_OUTPUTS_DIR")))
                ->Save("current", rank.state,
                       {.step = 42, .metrics = {{"loss", 0.5}}, .max_file_size = 32}));
}

TEST(FormatTest, Version1OpensWhole) {
  const RunClient run = Must(RunClient::Connect("tests/formats"));
  EXPECT_OK(run.Verify("v1"));
  const Checkpoint checkpoint = Must(run.Open("v1"));
  Holding rank(Holding::kDestination);
  Describe(rank);
  const Loaded loaded = Must(checkpoint.Load(rank.state));
  EXPECT_TRUE(rank.IsLoaded());
  EXPECT_EQ(loaded.values, rank.state.values);
  EXPECT_EQ(loaded.info.step, 42);
  EXPECT_EQ(loaded.info.metrics.at("loss"), 0.5);
  EXPECT_THAT(loaded.info.parts, ElementsAre("ema"));
  EXPECT_THAT(loaded.info.ties.at(0).names, ElementsAre("embed", "head"));
  EXPECT_EQ(Must(checkpoint.ReadFile("config.json")), "{}\n");
}

class ManyBlocksTest : public ServiceTest {};

TEST_F(ManyBlocksTest, ALoadReadsAndChecksOnlyTheChecksumsThatItNeeds) {
  server_options_.window_size = 1 << 20;
  Restart();
  // Just more blocks than are read whole.
  const Whole tensor = Make("w", {33'000, 4096}, DType::kU8);
  ASSERT_OK(SaveWhole("a", {tensor}));
  const auto load_rows = [&](int64_t begin) {
    std::vector<Holding> ranks = Destinations(1);
    ranks[0].Add(tensor, Rows(tensor.shape, begin, begin + 2));
    const absl::Status status = Load("a", ranks).status();
    EXPECT_EQ(ranks[0].IsLoaded(), status.ok());
    return status;
  };
  EXPECT_OK(load_rows(32'998));
  EXPECT_OK(Client().Verify("a"));
  FlipBit(PathOf("a/state/blocks.bin"), int64_t{32'998} * 8);
  EXPECT_OK(load_rows(511));
  EXPECT_THAT(load_rows(32'998), Fails(Code::kDataLoss, "blocks.bin"));
  EXPECT_THAT(Client().Verify("a"), Fails(Code::kDataLoss, "blocks.bin"));
}

}  // namespace
}  // namespace tiepoint::testing
