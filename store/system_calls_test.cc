// The folder storage against a kernel that writes short, fails to sync and counts. The linker hands
// its calls to the functions below.

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <filesystem>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "shard/geometry/checksum.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/pruning.h"
#include "store/folder/folder_storage.h"
#include "store/format/manifest.h"
#include "store/names.h"
#include "tests/support/testing.h"

namespace {

thread_local std::vector<std::string> synced;
thread_local bool syncs_fail = false;
thread_local size_t longest_write = SIZE_MAX;

// On NFS, each of these calls can be a round trip.
std::atomic<int> syncs, fetches, mode_changes;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the linker's names.
extern "C" int __real_fsync(int fd);
extern "C" ssize_t __real_pwrite(int fd, const void* bytes, size_t size, off_t offset);
extern "C" int __real_statx(int at, const char* path, int flags, unsigned mask, struct statx* out);
extern "C" int __real_fchmod(int fd, mode_t mode);

extern "C" int __wrap_statx(int at, const char* path, int flags, unsigned mask, struct statx* out) {
  ++fetches;
  return __real_statx(at, path, flags, mask, out);
}

extern "C" int __wrap_fchmod(int fd, mode_t mode) {
  ++mode_changes;
  return __real_fchmod(fd, mode);
}

extern "C" int __wrap_fsync(int fd) {
  ++syncs;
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

TEST_F(SystemCallsTest, ARepeatedSaveAndItsPruningMakeFewRoundTrips) {
  const Catalogue run(storage_, "");
  FilePlan plan;
  plan.folders = {"state"};
  Contents contents;
  contents.manifest.set_format_version(kFormatVersion);
  contents.manifest.set_checksum_algorithm(kChecksumAlgorithm);
  contents.manifest.set_block_size(4096);
  for (const std::string_view path : {kBlocksFile, kTableFile}) {
    contents.side_files.emplace(path, "");
    v1::StoredFile& file = *contents.manifest.add_files();
    file.set_path(path);
    file.set_checksum(std::string(16, '0'));
  }
  v1::Retention retention;
  retention.set_keep_last(1);

  // The first saves make folders, and a slow one may have to scan the run again.
  int fewest_to_commit = INT_MAX;
  int fewest_in_all = INT_MAX;
  for (const std::string name : {"a", "b", "c", "d", "e", "f"}) {
    syncs = fetches = mode_changes = 0;
    ASSERT_OK(Must(Attempt::Begin(run, {name}, plan))->Commit(contents));
    fewest_to_commit = std::min(fewest_to_commit, fetches.load());
    ASSERT_OK(Prune(run, retention, name));
    ASSERT_OK(EmptyTrash(run));
    if (name != "a") fewest_in_all = std::min(fewest_in_all, fetches.load());
  }
  EXPECT_THAT(Must(storage_->List("")), ElementsAre(kPrivateFolder, "f"));
  EXPECT_LE(fewest_to_commit, 84);
  EXPECT_LE(fewest_in_all, 206);
  EXPECT_EQ(syncs, 13);
  EXPECT_EQ(mode_changes, 0);
}

}  // namespace
}  // namespace tiepoint::testing
