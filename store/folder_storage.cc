#include "store/folder_storage.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "shard/status_macros.h"
#include "shard/text.h"
#include "store/folder_files.h"
#include "store/folder_lease.h"
#include "store/posix.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;

// NFS, many FUSE file systems and old kernels take no flags on a rename.
bool RenameFlagRefused(int error) {
  return error == EINVAL || error == ENOSYS || error == EOPNOTSUPP;
}

absl::Status Sync(const std::string& directory) {
  const Descriptor fd(open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!fd.valid()) return StorageError(errno, "open", directory);
  // EINVAL: this file system has no such call, and keeps its directories by its own means.
  if (fsync(fd.get()) != 0 && errno != EINVAL) return StorageError(errno, "sync", directory);
  return absl::OkStatus();
}

absl::Status MakeDurably(const fs::path& directory) {
  std::error_code ignored;
  if (fs::is_directory(directory, ignored)) return absl::OkStatus();
  TP_RETURN_IF_ERROR(MakeDurably(directory.parent_path()));
  if (mkdir(directory.c_str(), 0777) != 0) {
    const int error = errno == EEXIST ? ENOTDIR : errno;
    if (!fs::is_directory(directory, ignored)) {
      return StorageError(error, "make the folder", directory.native());
    }
  }
  return Sync(directory.parent_path());
}

class FolderStorage : public Storage {
 public:
  explicit FolderStorage(std::string root) : root_(std::move(root)) {}

  std::string Locate(std::string_view path) const override { return JoinPath(root_, path); }

  absl::StatusOr<bool> Exists(std::string_view path) override {
    const std::string full = Locate(path);
    struct stat status{};
    if (lstat(full.c_str(), &status) == 0) return true;
    if (errno == ENOENT || errno == ENOTDIR) return false;
    return StorageError(errno, "examine", full);
  }

  absl::StatusOr<std::vector<std::string>> List(std::string_view directory) override {
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator entry(Locate(directory), error), end; !error && entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (error && error.value() != ENOENT)
      return StorageError(error.value(), "list", Locate(directory));
    std::ranges::sort(names);
    return names;
  }

  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(std::string_view path,
                                                     Caching caching) override {
    return OpenFolderFile(Locate(path), caching);
  }

  absl::StatusOr<std::unique_ptr<WritableFile>> Create(std::string_view path,
                                                       int64_t size) override {
    return CreateFolderFile(Locate(path), size);
  }

  absl::Status MakeDirectories(std::string_view directory) override {
    return MakeDurably(Locate(directory));
  }

  absl::Status MakeDirectory(std::string_view directory) override {
    const std::string full = Locate(directory);
    if (mkdir(full.c_str(), 0777) != 0) return StorageError(errno, "make the folder", full);
    return absl::OkStatus();
  }

  absl::Status SyncDirectory(std::string_view directory) override {
    return Sync(Locate(directory));
  }

  absl::Status Rename(std::string_view from, std::string_view to) override {
    const std::string source = Locate(from);
    const std::string target = Locate(to);
    int result = renameat2(AT_FDCWD, source.c_str(), AT_FDCWD, target.c_str(), RENAME_NOREPLACE);
    // A plain rename of a directory can replace only an empty one, so it loses nothing either.
    if (result != 0 && RenameFlagRefused(errno)) result = rename(source.c_str(), target.c_str());
    if (result == 0) return absl::OkStatus();
    const int error = errno == ENOTEMPTY || errno == ENOTDIR ? EEXIST : errno;
    return StorageError(error, absl::StrCat("rename ", Quote(source), " to"), target);
  }

  absl::Status Exchange(std::string_view a, std::string_view b) override {
    const std::string first = Locate(a);
    const std::string second = Locate(b);
    if (renameat2(AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(), RENAME_EXCHANGE) == 0) {
      return absl::OkStatus();
    }
    const int error = RenameFlagRefused(errno) ? ENOSYS : errno;
    return StorageError(error, absl::StrCat("exchange ", Quote(first), " with"), second);
  }

  absl::Status Remove(std::string_view path) override {
    std::error_code error;
    fs::remove_all(Locate(path), error);
    // ENOENT: someone else is removing it as well.
    if (error && error.value() != ENOENT)
      return StorageError(error.value(), "remove", Locate(path));
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Lease>> TakeLease(std::string_view path) override {
    return TakeFolderLease(Locate(path));
  }

  absl::StatusOr<bool> IsLeased(std::string_view path) override {
    return IsFolderLeaseLive(Locate(path));
  }

 private:
  std::string root_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Storage>> OpenFolderStorage(std::string_view root) {
  if (root.empty() || root.find('\0') != std::string_view::npos) {
    return absl::InvalidArgumentError(absl::StrCat(Quote(root), " is not the name of a folder"));
  }
  std::error_code error;
  fs::path path = fs::absolute(root, error);
  if (!error) path = fs::weakly_canonical(path, error);
  if (error) return StorageError(error.value(), "resolve", root);
  if (!path.has_filename()) path = path.parent_path();
  if (fs::exists(path, error) && !fs::is_directory(path, error)) {
    return StorageError(ENOTDIR, "use", root);
  }
  return std::make_shared<FolderStorage>(path);
}

}  // namespace tiepoint
