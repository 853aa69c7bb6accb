// What every Storage must do, on a disk's file system and on tmpfs.

#include "store/storage.h"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <string>

#include "store/folder_storage.h"
#include "store/posix.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

using Code = absl::StatusCode;
using ::testing::ElementsAre;

class StorageTest : public ::testing::TestWithParam<std::string> {
 protected:
  StorageTest() { EXPECT_OK(storage_->MakeDirectories("")); }

  const TempFolder folder_{GetParam()};
  const std::shared_ptr<Storage> storage_ = Must(OpenFolderStorage(folder_ / "not/yet/"));
};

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

TEST_P(StorageTest, CreatingAndRenamingNeverReplace) {
  for (const std::string name : {"a", "b"}) {
    ASSERT_OK(storage_->MakeDirectory(name));
    ASSERT_OK(WriteFile(*storage_, name + "/from-" + name, ""));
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

TEST_P(StorageTest, RemovingFollowsNoLink) {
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

TEST_P(StorageTest, ALeaseFromAnotherHostLivesUntilItExpires) {
  const std::string path = storage_->Locate("lease");
  WriteBytes(path, BootId());
  EXPECT_FALSE(Must(storage_->IsLeased("lease")));
  WriteBytes(path, "another kernel");
  EXPECT_TRUE(Must(storage_->IsLeased("lease")));
  std::filesystem::last_write_time(
      path, std::filesystem::last_write_time(path) - std::chrono::minutes(11));
  EXPECT_FALSE(Must(storage_->IsLeased("lease")));
}

INSTANTIATE_TEST_SUITE_P(Folders, StorageTest, ::testing::Values(::testing::TempDir(), "/dev/shm"));

}  // namespace
}  // namespace tiepoint::testing
