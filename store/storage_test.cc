// What every Storage must do: on a disk's file system, on tmpfs, and in the bucket that
// TIEPOINT_TEST_S3 names, if it is set.

#include "store/storage.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "base/parallel.h"
#include "base/posix.h"
#include "base/random_id.h"
#include "store/open_storage.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

using Code = absl::StatusCode;
using ::testing::ElementsAre;

class StorageTest : public ::testing::TestWithParam<std::string> {
 protected:
  StorageTest() { EXPECT_OK(storage_->MakeDirectories("")); }

  const bool in_bucket_ = GetParam().starts_with(kS3Scheme);
  const TempFolder folder_{in_bucket_ ? ::testing::TempDir() : GetParam()};
  // Links are refused in one of the folders, which takes other system calls.
  const std::shared_ptr<Storage> storage_ =
      Must(OpenStorage(in_bucket_ ? JoinPath(GetParam(), RandomId()) : folder_ / "not/yet/",
                       GetParam() == "/dev/shm" ? Links::kRefuse : Links::kFollow));
};

// What only folders do.
using FolderTest = StorageTest;

TEST_P(StorageTest, CreatingIsExclusive) {
  ASSERT_OK(WriteFile(*storage_, "a", "first"));
  EXPECT_THAT(WriteFile(*storage_, "a", "second"), Fails(Code::kAlreadyExists));
  EXPECT_EQ(Must(ReadAll(*Must(storage_->Open("a", Caching::kCached)), 5)), "first");
  std::atomic<int> winners = 0;
  EXPECT_OK(ParallelFor(8, 8, [&](size_t, int) {
    winners += storage_->Mark("contested").ok() ? 1 : 0;
    return absl::OkStatus();
  }));
  EXPECT_EQ(winners, 1);
}

TEST_P(StorageTest, AnyNameIsListedFoundAndRemovedAsItIs) {
  const std::vector<std::string> names = {"a", "a b+c", "a%2Fb", "a&<b>", "a-b", "a?x=1#y", "é"};
  for (const std::string& name : names) {
    ASSERT_OK(storage_->MakeDirectories(JoinPath("top", name)));
    ASSERT_OK(WriteFile(*storage_, JoinPath("top/" + name, name), name));
  }
  EXPECT_EQ(Must(storage_->List("top")), names);
  for (const std::string& name : names) {
    EXPECT_EQ(
        Must(ReadAll(*Must(storage_->Open(JoinPath("top/" + name, name), Caching::kCached)), 99)),
        name);
    EXPECT_TRUE(Must(storage_->Exists("top/" + name)));
    ASSERT_OK(storage_->Remove("top/" + name));
    EXPECT_FALSE(Must(storage_->Exists("top/" + name)));
  }
  EXPECT_THAT(Must(storage_->List("top")), ElementsAre());
  EXPECT_THAT(storage_->Open("top/a/a", Caching::kCached), Fails(Code::kNotFound, "top/a/a"));
}

TEST_P(StorageTest, AListingOfMoreThanAPageIsWhole) {
  ASSERT_OK(ParallelFor(1100, 8, [&](size_t i, int) { return storage_->Mark(std::to_string(i)); }));
  EXPECT_EQ(Must(storage_->List("")).size(), 1100);
}

TEST_P(StorageTest, WindowsMayComeInAnyOrderAndEndAnywhere) {
  constexpr int64_t kWindow = 128 << 10;
  const std::string bytes = Random().Bytes((2 * kWindow) + 70'001);
  const Mapping aligned = Must(Mapping::Create(std::ssize(bytes)));
  std::ranges::copy(std::as_bytes(std::span(bytes)), aligned.bytes().begin());
  const auto file = Must(storage_->Create("f", std::ssize(bytes)));
  ASSERT_OK(file->WriteAt(2 * kWindow, aligned.bytes().subspan(2 * kWindow)));
  ASSERT_OK(file->WriteAt(0, aligned.bytes().first(kWindow)));
  ASSERT_OK(file->WriteAt(kWindow, std::as_bytes(std::span(bytes)).subspan(kWindow, kWindow)));
  ASSERT_OK(file->Finish());
  for (const Caching caching : {Caching::kCached, Caching::kDirect}) {
    const auto source = Must(storage_->Open("f", caching));
    std::ranges::fill(aligned.bytes(), std::byte{0});
    ASSERT_OK(source->ReadAt(0, aligned.bytes()));
    EXPECT_TRUE(std::ranges::equal(aligned.bytes(), std::as_bytes(std::span(bytes))));
    EXPECT_THAT(source->ReadAt(kWindow, aligned.bytes()), Fails(Code::kDataLoss, "ends at"));
  }
}

TEST_P(FolderTest, CreatingAndRenamingNeverReplace) {
  for (const std::string name : {"a", "b"}) {
    ASSERT_OK(storage_->MakeDirectory(name));
    ASSERT_OK(WriteFile(*storage_, JoinPath(name, "from-" + name), ""));
  }
  EXPECT_THAT(storage_->Create("a/from-a", 0), Fails(Code::kAlreadyExists));
  EXPECT_THAT(storage_->Rename("a", "b"), Fails(Code::kAlreadyExists));
  EXPECT_THAT(storage_->Rename("x", "y"), Fails(Code::kNotFound));
  ASSERT_OK(storage_->Exchange("a", "b"));
  ASSERT_OK(storage_->Rename("a", "c"));
  EXPECT_THAT(Must(storage_->List("c")), ElementsAre("from-b"));
  EXPECT_THAT(Must(storage_->List("a")), ElementsAre());
  EXPECT_THAT(storage_->Open("a/from-a", Caching::kCached), Fails(ErrorKind::kStorage, "a/from-a"));
}

TEST_P(FolderTest, RemovingFollowsNoLink) {
  WriteBytes(folder_ / "outside/precious", "x");
  ASSERT_OK(storage_->MakeDirectory("a"));
  std::filesystem::create_directory_symlink(folder_ / "outside", storage_->Locate("a/link"));
  EXPECT_OK(storage_->Remove("a"));
  EXPECT_OK(storage_->Remove("a"));
  EXPECT_FALSE(Must(storage_->Exists("a")));
  EXPECT_EQ(ReadBytes(folder_ / "outside/precious"), "x");
}

TEST_P(StorageTest, ALeaseLivesWhileItIsHeld) {
  auto lease = Must(storage_->TakeLease("lease"));
  EXPECT_TRUE(Must(storage_->IsLeased("lease")));
  lease.reset();
  EXPECT_FALSE(Must(storage_->IsLeased("lease")));
}

TEST_P(FolderTest, ALeaseFromAnotherHostLivesUntilItExpires) {
  const std::string path = storage_->Locate("lease");
  WriteBytes(path, "another kernel");
  EXPECT_TRUE(Must(storage_->IsLeased("lease")));
  std::filesystem::last_write_time(
      path, std::filesystem::last_write_time(path) - std::chrono::minutes(11));
  EXPECT_FALSE(Must(storage_->IsLeased("lease")));
}

std::vector<std::string> Roots(bool with_bucket) {
  std::vector<std::string> roots = {::testing::TempDir(), "/dev/shm"};
  if (const char* bucket = std::getenv("TIEPOINT_TEST_S3"); bucket != nullptr && with_bucket)
    roots.emplace_back(bucket);
  return roots;
}

INSTANTIATE_TEST_SUITE_P(Roots, StorageTest, ::testing::ValuesIn(Roots(/*with_bucket=*/true)));
INSTANTIATE_TEST_SUITE_P(Roots, FolderTest, ::testing::ValuesIn(Roots(/*with_bucket=*/false)));

}  // namespace
}  // namespace tiepoint::testing
