// How a model's folder is published, by an export, by save_model and by offloading.
//
// 1. The files are written to a hidden folder, and synced. It lies beside the destination, or in it
//    if that exists.
// 2. The hidden folder takes the destination's name. But one that exists may be a mount point or
//    somebody's working directory, so it is given the entries one by one. Loaders start from an
//    index or a single file of weights, so those come last.
// 3. The new names are synced.
//
// So a folder that a loader can open is whole. An export replaces nothing, and takes back what it
// has moved if step 2 or 3 fails. PublishOver removes an earlier model's index before step 2, and
// the rest of its weights after step 3, so that a crash leaves the old weights, the new or none.

#include "convert/staged_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <span>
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
#include "convert/weight_file.h"
#include "store/folder/folder_storage.h"
#include "store/names.h"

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

// Returns the first of those that a loader may start from.
auto PutStartsLast(std::vector<Written>& entries) {
  const auto is_other = [](const Written& entry) {
    const std::optional<WeightFile> file = WeightFile::Of(entry.name);
    return !file || file->is_shard;
  };
  return std::ranges::stable_partition(entries, is_other).begin();
}

// Steps 2 and 3 of an export. Without `name`, the entries of `staging` are moved.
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
    PutStartsLast(whole.entries);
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

// One call of PublishOver.
struct Replacement {
  absl::Status Run() {
    TP_ASSIGN_OR_RETURN(Written whole, Record(folder, staging));
    std::erase_if(whole.entries, [](const Written& entry) {
      return entry.name == kManifestFile || kTableFile.starts_with(entry.name + "/");
    });
    TP_RETURN_IF_ERROR(SyncFiles(whole, staging));
    std::set<std::string> names;
    std::set<std::pair<std::string, std::string>> kinds;
    bool has_shards = false;
    for (const Written& entry : whole.entries) {
      names.insert(entry.name);
      if (const auto file = WeightFile::OfStock(entry.name)) {
        kinds.emplace(file->stem, file->format);
        has_shards |= file->is_shard;
      }
    }
    TP_ASSIGN_OR_RETURN(const std::vector<std::string> earlier, folder.List(""));
    for (const std::string& name : earlier) {
      const auto file = WeightFile::OfStock(name);
      if (has_shards && file && file->is_index && kinds.contains({file->stem, file->format}))
        TP_RETURN_IF_ERROR(RemoveEarlier(name));
    }
    TP_RETURN_IF_ERROR(Sync(""));
    const auto starts = PutStartsLast(whole.entries);
    TP_RETURN_IF_ERROR(Move({whole.entries.begin(), starts}, ""));
    TP_RETURN_IF_ERROR(Move({starts, whole.entries.end()}, ""));
    for (const std::string& name : earlier) {
      const auto file = WeightFile::OfStock(name);
      if (!file || names.contains(name)) continue;
      if (kinds.contains({file->stem, file->format})) {
        TP_RETURN_IF_ERROR(RemoveEarlier(name));
      } else if (!file->is_shard &&
                 kinds.contains({file->stem == "model" ? "pytorch_model" : file->stem, "bin"})) {
        // Loaders prefer safetensors, and would take those for the new model.
        TP_ASSIGN_OR_RETURN(warnings.emplace_back(), MoveAside(folder.Locate(name)));
      }
    }
    return Sync("");
  }

  absl::Status Move(std::span<const Written> entries, const std::string& parent) {
    for (const Written& entry : entries) {
      const std::string path = JoinPath(parent, entry.name);
      const std::string to = folder.Locate(path);
      TP_ASSIGN_OR_RETURN(const FileStatus earlier, folder.Stat(path));
      if (earlier.kind == FileStatus::Kind::kLink) TP_RETURN_IF_ERROR(RemoveEarlier(path));
      if (S_ISDIR(entry.status.st_mode)) {
        TP_RETURN_IF_ERROR(folder.MakeDirectories(path));
        TP_RETURN_IF_ERROR(Move(entry.entries, path));
      } else if (rename(folder.Locate(JoinPath(staging, path)).c_str(), to.c_str()) != 0) {
        return StorageError(errno, "create", to);
      }
    }
    return Sync(parent);
  }

  // Anything but a plain file is somebody else's, and is only moved aside.
  absl::Status RemoveEarlier(const std::string& path) {
    TP_ASSIGN_OR_RETURN(const FileStatus earlier, folder.Stat(path));
    if (earlier.kind == FileStatus::Kind::kAbsent) return absl::OkStatus();
    if (earlier.kind == FileStatus::Kind::kFile) return folder.Remove(path);
    TP_ASSIGN_OR_RETURN(warnings.emplace_back(), MoveAside(folder.Locate(path)));
    return absl::OkStatus();
  }

  absl::Status SyncFiles(const Written& written, const std::string& path) const {
    for (const Written& entry : written.entries) {
      TP_RETURN_IF_ERROR(SyncFiles(entry, JoinPath(path, entry.name)));
    }
    if (!is_durable || !S_ISREG(written.status.st_mode)) return absl::OkStatus();
    const Descriptor file(open(folder.Locate(path).c_str(), O_RDONLY | O_CLOEXEC));
    if (file.valid() && fsync(file.get()) == 0) return absl::OkStatus();
    return StorageError(errno, "sync", folder.Locate(path));
  }

  absl::Status Sync(const std::string& path) const {
    return is_durable ? folder.SyncDirectory(path) : absl::OkStatus();
  }

  Storage& folder;
  std::string staging;
  bool is_durable;
  std::vector<std::string> warnings;
};

}  // namespace

absl::StatusOr<std::vector<std::string>> PublishOver(const fs::path& folder,
                                                     const std::string& staging, bool is_durable) {
  TP_ASSIGN_OR_RETURN(const auto storage, OpenFolderStorage(folder.string()));
  Replacement replacement{.folder = *storage, .staging = staging, .is_durable = is_durable};
  TP_RETURN_IF_ERROR(replacement.Run());
  return std::move(replacement.warnings);
}

absl::StatusOr<std::string> MoveAside(const fs::path& path) {
  TP_ASSIGN_OR_RETURN(const auto around, OpenFolderStorage(path.parent_path().string()));
  for (int number = 1;; ++number) {
    const std::string other = DisplacedName(path.filename().string(), number);
    TP_ASSIGN_OR_RETURN(const FileStatus taken, around->Stat(other));
    if (taken.kind != FileStatus::Kind::kAbsent) continue;
    TP_RETURN_IF_ERROR(around->Rename(path.filename().string(), other));
    return absl::StrCat(Quote(path.string()),
                        " was in the way of what has been written; it is now ", Quote(other));
  }
}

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
