// 1. The files are written to a hidden folder: beside the destination, or in it if it exists.
// 2. That folder takes the destination's name. But one that exists may be a mount point or
//    somebody's working directory, so it is given the entries one by one, the weights last.
// 3. The new names are synced.
//
// So a folder that a loader can open is whole. If step 2 or 3 fails, what was moved is removed.

#include "convert/staged_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "convert/new_folders.h"
#include "store/folder/folder_storage.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;

// A file or folder that we wrote, as it was then.
struct Written {
  std::string name;
  struct stat status{};
  std::vector<Written> entries;
};

absl::StatusOr<Written> Record(Storage& storage, const std::string& path) {
  Written written{.name = fs::path(path).filename()};
  if (lstat(storage.Locate(path).c_str(), &written.status) != 0) {
    return StorageError(errno, "examine", storage.Locate(path));
  }
  if (!S_ISDIR(written.status.st_mode)) return written;
  TP_ASSIGN_OR_RETURN(const std::vector<std::string> names, storage.List(path));
  for (const std::string& name : names) {
    TP_ASSIGN_OR_RETURN(written.entries.emplace_back(), Record(storage, JoinPath(path, name)));
  }
  return written;
}

// A new file may get the inode of a removed one, so its size and time count too.
bool IsUnchanged(const struct stat& then, const struct stat& now) {
  return then.st_dev == now.st_dev && then.st_ino == now.st_ino &&
         (then.st_mode & S_IFMT) == (now.st_mode & S_IFMT) &&
         (S_ISDIR(now.st_mode) ||
          (then.st_size == now.st_size && then.st_mtim.tv_sec == now.st_mtim.tv_sec &&
           then.st_mtim.tv_nsec == now.st_mtim.tv_nsec));
}

void RemoveIfOurs(int parent, const Written& written) {
  const char* name = written.name.c_str();
  struct stat now{};
  if (fstatat(parent, name, &now, AT_SYMLINK_NOFOLLOW) != 0 || !IsUnchanged(written.status, now)) {
    return;
  }
  if (S_ISDIR(now.st_mode)) {
    const Descriptor folder(openat(parent, name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    for (const Written& entry : written.entries) RemoveIfOurs(folder.get(), entry);
  }
  unlinkat(parent, name, S_ISDIR(now.st_mode) ? AT_REMOVEDIR : 0);
}

// Returns 0 or the error's number.
int MoveWithoutReplacing(const char* from, int parent, const Written& to) {
  const char* name = to.name.c_str();
  if (renameat2(AT_FDCWD, from, parent, name, RENAME_NOREPLACE) == 0) return 0;
  // NFS and many FUSE file systems take no flags on a rename, and some have no hard links either.
  if (errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP) return errno;
  const bool is_folder = S_ISDIR(to.status.st_mode);
  if (!is_folder && linkat(AT_FDCWD, from, parent, name, 0) == 0) return 0;
  // The name is taken exclusively, so that the rename replaces only what we made.
  const bool is_taken =
      is_folder
          ? mkdirat(parent, name, 0777) == 0
          : Descriptor(openat(parent, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)).valid();
  if (!is_taken) return errno;
  if (renameat(AT_FDCWD, from, parent, name) == 0) return 0;
  const int error = errno;
  unlinkat(parent, name, is_folder ? AT_REMOVEDIR : 0);
  return error;
}

// Steps 2 and 3. Without `name`, the entries of `staging` are moved.
absl::Status Publish(Storage& around, const std::string& staging, const std::string& name) {
  const Descriptor parent(open(around.Locate("").c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!parent.valid()) return StorageError(errno, "open", around.Locate(""));
  TP_ASSIGN_OR_RETURN(Written whole, Record(around, staging));
  std::vector<const Written*> moved;
  absl::Cleanup undo = [&] {
    for (const Written* written : moved) RemoveIfOurs(parent.get(), *written);
  };
  const auto move = [&](const std::string& from, const Written& to) {
    const int error = MoveWithoutReplacing(around.Locate(from).c_str(), parent.get(), to);
    if (error == EEXIST || error == ENOTEMPTY) {
      return absl::AlreadyExistsError(absl::StrCat(
          Quote(around.Locate(to.name)), " exists: it appeared during the export, and was kept"));
    }
    if (error != 0) return StorageError(error, "create", around.Locate(to.name));
    moved.push_back(&to);
    return absl::OkStatus();
  };
  if (name.empty()) {
    // Loaders begin with an index or a single file, which sort after the shards.
    std::ranges::stable_partition(whole.entries, [](const Written& entry) {
      return !absl::StrContains(entry.name, ".safetensors");
    });
    for (const Written& entry : whole.entries) {
      TP_RETURN_IF_ERROR(move(JoinPath(staging, entry.name), entry));
    }
    TP_RETURN_IF_ERROR(around.Remove(staging));
  } else {
    whole.name = name;
    TP_RETURN_IF_ERROR(move(staging, whole));
  }
  TP_RETURN_IF_ERROR(around.SyncDirectory(""));
  std::move(undo).Cancel();
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteStagedFolder(const std::string& folder,
                               const std::function<absl::Status(Storage&)>& write) {
  if (folder.empty() || absl::StrContains(folder, "://")) {
    return absl::InvalidArgumentError(absl::StrCat(Quote(folder), " is not a folder's path"));
  }
  std::error_code error;
  fs::path path = fs::absolute(folder, error);
  if (!error) path = fs::weakly_canonical(path, error);
  if (error) return StorageError(error.value(), "resolve", folder);
  if (!path.has_filename()) path = path.parent_path();
  const bool exists = fs::exists(fs::symlink_status(path, error));
  if (exists && !(fs::is_directory(path, error) && fs::is_empty(path, error))) {
    return absl::AlreadyExistsError(
        absl::StrCat(Quote(folder), " exists; export to a new folder or an empty one"));
  }
  const fs::path home = exists ? path : path.parent_path();
  TP_ASSIGN_OR_RETURN(const auto around, OpenFolderStorage(home.string()));
  const std::string staging = absl::StrCat(".tiepoint-export-", RandomId());
  absl::Cleanup clear = [&, parents = NewFolders::UpTo(home)] {
    around->Remove(staging).IgnoreError();
    parents.RemoveIfEmpty();
  };
  TP_RETURN_IF_ERROR(around->MakeDirectories(staging));
  TP_ASSIGN_OR_RETURN(const auto staged, OpenFolderStorage(around->Locate(staging)));
  TP_RETURN_IF_ERROR(write(*staged));
  TP_RETURN_IF_ERROR(Publish(*around, staging, exists ? "" : path.filename().string()));
  std::move(clear).Cancel();
  return absl::OkStatus();
}

}  // namespace tiepoint
