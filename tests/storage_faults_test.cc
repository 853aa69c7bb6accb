// Storage that fails, files that rot, and names that are taken, pinned or pruned.

#include <atomic>
#include <cerrno>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "store/posix.h"
#include "tests/support/faulty_storage.h"
#include "tests/support/service_fixture.h"

namespace tiepoint::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using CatalogueTest = ServiceTest;

enum class Saving { kNewName, kOverwrite, kOverwriteWithoutExchange };

// Makes the nth call to storage fail, and with `stays_down` all later ones too, as in a crash.
class FaultTest : public ServiceTest,
                  public ::testing::WithParamInterface<std::tuple<Saving, bool>> {
 protected:
  FaultTest() {
    server_options_.storage =
        WithHook(server_options_.storage, [this](std::string_view call, std::string_view path) {
          const auto [saving, stays_down] = GetParam();
          if (call == "exchange" && saving == Saving::kOverwriteWithoutExchange)
            return StorageError(ENOSYS, call, path);
          const int left = calls_left_--;
          return left == 0 || (left < 0 && stays_down) ? StorageError(ENOSPC, call, path)
                                                       : absl::OkStatus();
        });
    Restart();
  }
  ~FaultTest() override { server_.reset(); }

  static constexpr int kNever = 1 << 30;
  std::atomic<int> calls_left_ = kNever;
};

TEST_P(FaultTest, EveryCallMayFailAndLeavesTheOldOrTheNewWhole) {
  const auto [saving, stays_down] = GetParam();
  const std::vector<Whole> older = {Make("x", {3000}), Make("y", {10}), Make("z", {10})};
  const Whole newer = Make("w", {5000});
  std::vector<Holding> ranks(2);
  for (int rank = 0; rank < 2; ++rank) ranks[rank].Add(newer, Chunk(newer.shape, 0, rank, 2));
  const std::string name = saving == Saving::kNewName ? "second" : "first";
  job_options_.keep_last = 1;

  int failures = 0;
  for (int nth = 0; !HasFailure(); ++nth) {
    SCOPED_TRACE(nth);
    ASSERT_OK(SaveWhole("first", older, {.overwrite = true, .max_file_size = 1}));
    ExpectNoLeftovers();
    ASSERT_THAT(Listed(), ElementsAre("first"));

    calls_left_ = nth;
    const absl::StatusOr<Info> saved = Save(name, ranks, {.overwrite = true});
    Restart();
    if (calls_left_.exchange(kNever) >= 0) break;

    const Info latest = Must(Client().Latest()).value_or(Info{});
    ASSERT_OK(Client().Verify(latest.name));
    const bool is_new = latest.world_size == 2;
    ExpectLoads(latest.name, is_new ? std::vector{newer} : older, {1});
    if (KindOf(saved.status()) == ErrorKind::kOutcomeUnknown) {
      EXPECT_TRUE(stays_down);
    } else if (!saved.ok()) {
      ++failures;
      EXPECT_THAT(saved, Fails(ErrorKind::kStorage, "No space left"));
      EXPECT_FALSE(is_new);
      if (!stays_down) ExpectNoLeftovers();
    } else {
      EXPECT_TRUE(is_new);
      EXPECT_THAT(NamesIn(PathOf(name)),
                  ElementsAre("model.safetensors", "state", "tiepoint.json"));
    }
  }
  EXPECT_GT(failures, 20);
}

INSTANTIATE_TEST_SUITE_P(Ways, FaultTest,
                         ::testing::Combine(::testing::Values(Saving::kNewName, Saving::kOverwrite,
                                                              Saving::kOverwriteWithoutExchange),
                                            ::testing::Bool()));

TEST_F(CatalogueTest, AllIsSyncedBeforeTheRenameAndTheRunAfterIt) {
  absl::Mutex mutex;
  std::vector<std::string> calls;
  server_options_.storage =
      WithHook(server_options_.storage, [&](std::string_view call, std::string_view path) {
        const std::string staging = "run/.tiepoint/staging/";
        if (path.starts_with(staging)) path.remove_prefix(staging.size() + 32);
        const absl::MutexLock lock(mutex);
        if (call == "finish" || call == "sync" || path == "run/a")
          calls.push_back(std::string(call) + " " + std::string(path));
        return absl::OkStatus();
      });
  Restart();
  ASSERT_OK(SaveWhole("a", {Make("w", {1})}));
  server_.reset();
  EXPECT_THAT(calls, ElementsAre("finish /model.safetensors", "finish /state/blocks.bin",
                                 "finish /state/table.pb", "finish /tiepoint.json", "sync /state",
                                 "sync ", "rename run/a", "sync run"));
}

TEST_F(CatalogueTest, ATakenNameIsRefusedAndWhatIsNotOursIsNeverTouched) {
  const Whole w = Make("w", {3});
  ASSERT_OK(SaveWhole("a", {w}));
  EXPECT_THAT(SaveWhole("a", {Make("w", {3})}),
              Fails(Code::kAlreadyExists, PathOf("a"), "overwrite"));
  ExpectStored("a", {w});

  WriteBytes(PathOf("notes/mine.txt"), "precious");
  WriteBytes(PathOf("file"), "precious");
  job_options_.keep_last = 1;
  for (const char* name : {"notes", "file"}) {
    EXPECT_THAT(SaveWhole(name, {w}, {.overwrite = true}), Fails(Code::kAlreadyExists, name));
    EXPECT_THAT(Client().Delete(name), Fails(Code::kNotFound, name));
  }
  ASSERT_OK(SaveWhole("b", {w}));
  EXPECT_THAT(NamesIn(PathOf("")), ElementsAre(".tiepoint", "b", "file", "notes"));
  EXPECT_EQ(ReadBytes(PathOf("notes/mine.txt")), "precious");
}

TEST_F(CatalogueTest, APinGuardsAgainstPruningDeletingAndOverwriting) {
  server_options_.keep_last = 2;
  Restart();
  ASSERT_OK(SaveWhole("1", {}));
  ASSERT_OK(Client().Pin("latest"));
  for (const char* name : {"2", "3", "4"}) ASSERT_OK(SaveWhole(name, {}));
  EXPECT_THAT(Listed(), ElementsAre("1", "3", "4"));
  EXPECT_THAT(Client().Delete("1"), Fails(Code::kFailedPrecondition, "pinned"));
  EXPECT_THAT(SaveWhole("1", {}, {.overwrite = true}), Fails(Code::kFailedPrecondition, "pinned"));
  ASSERT_OK(Client().Unpin("1"));
  ASSERT_OK(Client().Delete("1"));
  EXPECT_THAT(Listed(), ElementsAre("3", "4"));
  ExpectNoLeftovers();
}

TEST_F(CatalogueTest, ASequenceNumberIsAboveAllThatWereClaimedOrAreListed) {
  ASSERT_OK(SaveWhole("a", {}));
  ASSERT_OK(SaveWhole("b", {}));
  ASSERT_OK(Client().Delete("b"));
  EXPECT_EQ(Must(SaveWhole("c", {})).sequence, 3);
  ExpectNoLeftovers();
  fs::remove_all(PathOf(".tiepoint"));
  EXPECT_EQ(Must(SaveWhole("d", {})).sequence, 4);
}

class DamageTest : public ServiceTest, public ::testing::WithParamInterface<Transport> {
 protected:
  DamageTest() {
    job_options_.connect.transport = GetParam();
    std::vector<Holding> ranks(1);
    for (const Whole& tensor : tensors_) ranks[0].Add(tensor);
    ranks[0].state.values = Value::Dict({{"own", Value::PerRank(0, Value::Int(1))}});
    ranks[0].state.files["config.json"] = "{}";
    EXPECT_OK(Save("a", ranks));
  }

  void ExpectBothToFail(const ::testing::Matcher<absl::Status>& matcher) {
    EXPECT_THAT(Client().Verify("a"), matcher);
    // Only the second rank reads the damage.
    std::vector<Holding> ranks = Destinations(2);
    for (const Whole& tensor : tensors_) ranks[1].Add(tensor);
    EXPECT_THAT(Load("a", ranks).status(), matcher);
  }

  const std::vector<Whole> tensors_ = {Make("big", {3000}), Make("small_1", {5}),
                                       Make("small_2", {5})};
  const std::string model_ = PathOf("a/model.safetensors");
};

TEST_P(DamageTest, AFlippedBitNamesTheFileAndJustItsTensor) {
  FlipBit(model_, Must(Client().Open("a")).Find("", "small_1")->offset + 3);
  ExpectBothToFail(Fails(Code::kDataLoss, "'model.safetensors'", "affects tensor 'small_1'"));
  EXPECT_THAT(Client().Verify("a").message(), Not(HasSubstr("small_2")));
}

TEST_P(DamageTest, ACutFileNamesTheFileAndTheTensor) {
  fs::resize_file(model_, fs::file_size(model_) - 8);
  ExpectBothToFail(
      Fails(Code::kDataLoss, "'model.safetensors'", "instead of", "affects tensor 'small_2'"));
}

TEST_P(DamageTest, AMissingFileIsDamage) {
  fs::remove(model_);
  ExpectBothToFail(Fails(Code::kDataLoss, "'model.safetensors' is missing", "tensor 'big'"));
}

TEST_P(DamageTest, DamageInAnyFileIsFound) {
  for (const auto& [path, bytes] : FilesIn(PathOf("a"))) {
    for (const int64_t offset : {int64_t{0}, std::ssize(bytes) / 2, std::ssize(bytes) - 1}) {
      FlipBit(PathOf("a/" + path), offset);
      EXPECT_THAT(Client().Verify("a"), Fails(Code::kDataLoss, path)) << offset;
      FlipBit(PathOf("a/" + path), offset);
    }
  }
  EXPECT_OK(Client().Verify("a"));
}

TEST_P(DamageTest, AnUnreadableManifestFailsLatestAndStopsNoSave) {
  ASSERT_OK(SaveWhole("b", {}));
  for (const bool removed : {false, true}) {
    removed ? static_cast<void>(fs::remove(PathOf("b/tiepoint.json")))
            : FlipBit(PathOf("b/tiepoint.json"), 100);
    EXPECT_THAT(Client().Latest(), Fails(Code::kDataLoss, PathOf("b"), "latest"));
    EXPECT_THAT(Must(Client().List()).front().damage, HasSubstr("tiepoint.json"));
    EXPECT_OK(Client().Open("a"));
  }
  job_options_.keep_last = 1;
  ASSERT_OK(SaveWhole("c", {}));
  EXPECT_THAT(Listed(), ElementsAre("b", "c"));
  ASSERT_OK(Client().Delete("b"));
  EXPECT_EQ(Must(Client().Latest()).value_or(Info{}).name, "c");
}

INSTANTIATE_TEST_SUITE_P(Transports, DamageTest,
                         ::testing::Values(Transport::kAuto, Transport::kGrpc));

}  // namespace
}  // namespace tiepoint::testing
