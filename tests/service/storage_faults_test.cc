// Storage that fails, files that rot, and names that are taken, pinned or pruned.

#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/posix.h"
#include "tests/support/faulty_storage.h"
#include "tests/support/service_fixture.h"

namespace tiepoint::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using CatalogueTest = ServiceTest;

TEST_F(CatalogueTest, AStorageErrorReachesEveryRankAndFreesTheStaging) {
  const Whole w = Make("w", {5000});
  std::vector<Holding> ranks(2);
  for (int rank = 0; rank < 2; ++rank) ranks[rank].Add(w, Chunk(w.shape, 0, rank, 2));
  ASSERT_OK(SaveWhole("older", {w}));
  const auto real = server_options_.storage;
  for (const std::string_view failing : {"write", "finish", "sync", "rename"}) {
    for (const int error : {ENOSPC, EACCES, EIO}) {
      server_options_.storage = WithHook(real, [=](std::string_view call, std::string_view path) {
        const bool fails = call == failing &&
                           (path == "run/new" || path.find("staging/") != std::string_view::npos);
        return fails ? StorageError(error, call, path) : absl::OkStatus();
      });
      Restart();
      EXPECT_THAT(Save("new", ranks), Fails(ErrorKind::kStorage, std::strerror(error)));
      EXPECT_THAT(Listed(), ElementsAre("older"));
      ExpectNoLeftovers();
    }
  }
  ExpectStored("older", {w});
}

TEST_F(CatalogueTest, AFailureAmongCallsThatRunSideBySideCommitsNothing) {
  std::vector<Whole> tensors;
  tensors.reserve(20);
  for (char name = 'a'; name < 'a' + 20; ++name) tensors.push_back(Make({name}, {9}));
  ASSERT_OK(SaveWhole("older", tensors));
  const auto real = server_options_.storage;
  for (const auto& [failing, end] : {std::pair{"create", "00007-of-00020.safetensors"},
                                     {"finish", "table.pb"},
                                     {"sync", "/state"}}) {
    const auto hook = [=](std::string_view call, std::string_view path) {
      return call == failing && path.ends_with(end) ? StorageError(EIO, call, path)
                                                    : absl::OkStatus();
    };
    server_options_.storage = WithHook(real, hook, real->traits().requests_at_once);
    Restart();
    EXPECT_THAT(SaveWhole("new", tensors, {.max_file_size = 1}), Fails(ErrorKind::kStorage, end));
    EXPECT_THAT(Listed(), ElementsAre("older"));
    ExpectNoLeftovers();
  }
}

TEST_F(CatalogueTest, AMountThatCannotRenameAFolderIsRefusedBeforeAnyData) {
  server_options_.storage =
      WithHook(server_options_.storage, [](std::string_view call, std::string_view path) {
        EXPECT_NE(call, "write");
        return call == "rename" ? StorageError(EOPNOTSUPP, call, path) : absl::OkStatus();
      });
  Restart();
  EXPECT_THAT(SaveWhole("a", {Make("w", {9})}),
              Fails(ErrorKind::kStorage, "renaming a folder", "s3://"));
}

TEST_F(CatalogueTest, AnOverwriteLeavesNoStaleFile) {
  ASSERT_OK(SaveWhole("a", {Make("x", {9}), Make("y", {9}), Make("z", {9})}, {.max_file_size = 1}));
  ASSERT_OK(SaveWhole("a", {Make("w", {9})}, {.overwrite = true}));
  EXPECT_THAT(NamesIn(PathOf("a")), ElementsAre("model.safetensors", "state", "tiepoint.json"));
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
  server_options_.retention.set_keep_last(2);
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
  // Only "a" has training state.
  EXPECT_THAT(Listed(), ElementsAre("b", "a", "c"));
  ASSERT_OK(Client().Delete("b"));
  EXPECT_EQ(Must(Client().Latest()).value_or(Info{}).name, "c");
}

INSTANTIATE_TEST_SUITE_P(Transports, DamageTest,
                         ::testing::Values(Transport::kAuto, Transport::kGrpc));

}  // namespace
}  // namespace tiepoint::testing
