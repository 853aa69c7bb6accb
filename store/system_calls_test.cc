// The folder storage against a kernel that writes short and fails to sync. The linker hands its
// calls to the functions below.

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "store/folder/folder_storage.h"
#include "tests/support/testing.h"

namespace {

thread_local std::vector<std::string> synced;
thread_local bool syncs_fail = false;
thread_local size_t longest_write = SIZE_MAX;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the linker's names.
extern "C" int __real_fsync(int fd);
extern "C" ssize_t __real_pwrite(int fd, const void* bytes, size_t size, off_t offset);

extern "C" int __wrap_fsync(int fd) {
  synced.push_back(std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd)).filename());
  if (!syncs_fail) return __real_fsync(fd);
  errno = EIO;
  return -1;
}

extern "C" ssize_t __wrap_pwrite(int fd, const void* bytes, size_t size, off_t offset) {
  return __real_pwrite(fd, bytes, std::min(size, longest_write), offset);
}
// NOLINTEND(readability-identifier-naming)

namespace tiepoint::testing {
namespace {

using ::testing::ElementsAre;

class SystemCallsTest : public ::testing::Test {
 protected:
  SystemCallsTest() {
    EXPECT_OK(storage_->MakeDirectories(""));
    synced.clear();
  }
  ~SystemCallsTest() override {
    syncs_fail = false;
    longest_write = SIZE_MAX;
  }

  const TempFolder folder_;
  const std::shared_ptr<Storage> storage_ = Must(OpenFolderStorage(folder_ / "root"));
};

TEST_F(SystemCallsTest, WhatIsSaidToBeDurableHasBeenSynced) {
  ASSERT_OK(storage_->MakeDirectories("a/b"));
  ASSERT_OK(WriteFile(*storage_, "a/b/file", "x"));
  ASSERT_OK(Must(storage_->Reopen({"a/b/file", 1}, 4096))->Finish());
  ASSERT_OK(storage_->SyncDirectory("a/b"));
  EXPECT_THAT(synced, ElementsAre("root", "a", "file", "file", "b"));
}

TEST_F(SystemCallsTest, AFailedSyncIsAnErrorAndIsNotRetried) {
  syncs_fail = true;
  EXPECT_THAT(WriteFile(*storage_, "file", "x"),
              Fails(ErrorKind::kStorage, "sync", "Input/output"));
  EXPECT_THAT(storage_->MakeDirectories("a"), Fails(ErrorKind::kStorage, "sync"));
  EXPECT_THAT(synced, ElementsAre("file", "root"));
  EXPECT_FALSE(Must(storage_->Exists("a")));
}

TEST_F(SystemCallsTest, ShortWritesAreCarriedOn) {
  const std::string bytes = Random().Bytes(300'000);
  const Mapping aligned = Must(Mapping::Create(std::ssize(bytes)));
  std::ranges::copy(std::as_bytes(std::span(bytes)), aligned.bytes().begin());
  for (const size_t longest : {1000, 8192}) {
    longest_write = longest;
    const std::string name = std::to_string(longest);
    ASSERT_OK(Must(storage_->Create(name, std::ssize(bytes)))->WriteAt(0, aligned.bytes()));
    EXPECT_TRUE(ReadBytes(storage_->Locate(name)) == bytes);
  }
}

}  // namespace
}  // namespace tiepoint::testing
