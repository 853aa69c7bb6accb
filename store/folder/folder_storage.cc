#include "store/folder/folder_storage.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/folder/entered_folder.h"
#include "store/folder/folder_commit.h"
#include "store/folder/folder_files.h"
#include "store/folder/folder_lease.h"
#include "store/folder/folder_listing.h"
#include "store/folder/network_mounts.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;

// On a network, each call is a round trip. On a disk, syncs that wait together share a flush.
constexpr int kRequestsAtOnce = 8;

// NFS, many FUSE file systems and old kernels take no flags on a rename.
bool RenameFlagRefused(int error) {
  return error == EINVAL || error == ENOSYS || error == EOPNOTSUPP;
}

absl::Status Sync(const RootedPath& directory) {
  const Descriptor fd = directory.Open(O_RDONLY | O_DIRECTORY);
  if (!fd.valid()) return directory.Failed("open");
  // EINVAL: this file system has no such call, and keeps its directories by its own means.
  if (fsync(fd.get()) != 0 && errno != EINVAL) return directory.Failed("sync");
  return absl::OkStatus();
}

FileStatus::Kind KindOfFile(mode_t mode) {
  if (S_ISREG(mode)) return FileStatus::Kind::kFile;
  if (S_ISDIR(mode)) return FileStatus::Kind::kFolder;
  return S_ISLNK(mode) ? FileStatus::Kind::kLink : FileStatus::Kind::kOther;
}

absl::StatusOr<FileStatus> StatOf(const RootedPath& place) {
  struct stat status{};
  if (place.With([&](const char* real) { return lstat(real, &status); }) != 0) {
    if (errno == ENOENT || errno == ENOTDIR || errno == ELOOP) return FileStatus();
    return place.Failed("examine");
  }
  return FileStatus{KindOfFile(status.st_mode),
                    status.st_size,
                    absl::TimeFromTimespec(status.st_mtim),
                    absl::TimeFromTimespec(status.st_ctim),
                    status.st_ino,
                    ~status.st_mode & (S_IRWXG | S_IRWXO),
                    status.st_blksize};
}

bool IsPrivate(std::string_view path) {
  return absl::StrContains(absl::StrCat("/", path, "/"), absl::StrCat("/", kPrivateFolder, "/"));
}

int Mkdir(const char* path) { return mkdir(path, 0777); }

int RenameWith(const RootedPath& from, const RootedPath& to, unsigned flags) {
  return from.With([&](const char* source) {
    return to.With(
        [&](const char* target) { return renameat2(AT_FDCWD, source, AT_FDCWD, target, flags); });
  });
}

// Moving a folder rewrites its "..", so one of ours that is read-only is writable for that moment.
int RenameReadOnlyToo(const RootedPath& from, const RootedPath& to, unsigned flags) {
  if (RenameWith(from, to, flags) == 0) return 0;
  if (errno != EACCES) return -1;
  const Descriptor folder = from.Open(O_PATH | O_DIRECTORY | O_NOFOLLOW);
  const std::string handle = absl::StrCat("/proc/self/fd/", folder.get());
  struct stat status{};
  if (fstat(folder.get(), &status) != 0 || (status.st_mode & S_IWUSR) != 0 ||
      chmod(handle.c_str(), status.st_mode | S_IWUSR) != 0) {
    errno = EACCES;
    return -1;
  }
  const int result = RenameWith(from, to, flags);
  const int error = errno;
  chmod(handle.c_str(), status.st_mode);
  errno = error;
  return result;
}

class FolderStorage : public Storage {
 public:
  FolderStorage(std::string root, Links links)
      : root_(std::move(root)), links_(links), coherent_(root_) {}

  std::string Locate(std::string_view path) const override { return JoinPath(root_, path); }

  absl::StatusOr<bool> Exists(std::string_view path) override {
    TP_ASSIGN_OR_RETURN(const FileStatus status, Stat(path));
    return status.kind != FileStatus::Kind::kAbsent;
  }

  absl::StatusOr<FileStatus> Stat(std::string_view path) override {
    Refresh(path, links_, /*follows=*/false);
    return StatOf(At(path));
  }

  absl::StatusOr<std::vector<std::string>> List(std::string_view directory) override {
    std::vector<std::string> names;
    TP_RETURN_IF_ERROR(ForEachEntry(
        Look(directory), [&](int, const dirent& entry) { names.emplace_back(entry.d_name); }));
    std::ranges::sort(names);
    return names;
  }

  absl::StatusOr<std::vector<Subfolder>> Survey(std::string_view directory,
                                                std::string_view file) override {
    return SurveyFolder(Look(directory), file);
  }

  std::shared_ptr<Storage> AroundTargetOf(std::string_view link) override {
    std::error_code error;
    if (links_ == Links::kRefuse || !fs::is_symlink(Locate(link), error)) return nullptr;
    const fs::path target = fs::canonical(Locate(link), error);
    return error ? nullptr : std::make_shared<FolderStorage>(target.parent_path(), links_);
  }

  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(std::string_view path,
                                                     Caching caching) override {
    return OpenFolderFile(Look(path), caching);
  }

  absl::StatusOr<std::unique_ptr<WritableFile>> Create(std::string_view path,
                                                       int64_t size) override {
    return CreateFolderFile(At(path), size);
  }

  absl::StatusOr<std::unique_ptr<WritableFile>> Reopen(const SharedFile& file,
                                                       int64_t /*window_size*/) override {
    return ReopenFolderFile(Look(file.path), file.size);
  }

  absl::Status Mark(std::string_view path) override {
    const RootedPath place = At(path);
    const Descriptor fd = place.Open(O_WRONLY | O_CREAT | O_EXCL);
    if (!fd.valid()) return place.Failed("create");
    place.ShareLikeParent(fd);
    return absl::OkStatus();
  }

  absl::Status MakeDirectories(std::string_view directory) override {
    const RootedPath place = Look(directory);
    if (IsPrivate(directory)) TP_RETURN_IF_ERROR(CheckCanCommit(place.shown()));
    if (place.Open(O_PATH | O_DIRECTORY).valid()) return absl::OkStatus();
    if (errno != ENOENT) return place.Failed("make the folder");
    if (directory.empty()) {
      const fs::path root = root_;
      return FolderStorage(root.parent_path(), Links::kFollow)
          .MakeDirectories(root.filename().native());
    }
    const std::string parent = fs::path(directory).parent_path();
    TP_RETURN_IF_ERROR(MakeDirectories(parent));
    const absl::Status made = MakeDirectory(directory);
    if (!absl::IsAlreadyExists(made)) TP_RETURN_IF_ERROR(made);
    if (made.ok() && IsPrivate(directory)) {
      const RootedPath fresh = At(directory);
      fresh.ShareLikeParent(fresh.Open(O_RDONLY | O_DIRECTORY | O_NOFOLLOW));
    }
    const absl::Status synced = SyncDirectory(parent);
    // The next caller would take it for durable.
    if (!synced.ok() && made.ok()) At(directory).With(rmdir);
    return synced;
  }

  absl::Status MakeDirectory(std::string_view directory) override {
    const RootedPath place = At(directory);
    return place.With(Mkdir) == 0 ? absl::OkStatus() : place.Failed("make the folder");
  }

  absl::Status SyncDirectory(std::string_view directory) override { return Sync(At(directory)); }

  absl::Status Rename(std::string_view from, std::string_view to) override {
    const RootedPath source = WithoutLinks(from);
    const RootedPath target = WithoutLinks(to);
    // What is on its way back to its owner must arrive. Elsewhere, read-only means what it says.
    const auto move = IsPrivate(from) && !IsPrivate(to) ? RenameReadOnlyToo : RenameWith;
    int result = move(source, target, RENAME_NOREPLACE);
    if (result != 0 && RenameFlagRefused(errno)) {
      // A plain rename cannot replace a directory that has contents, but would replace a file.
      TP_ASSIGN_OR_RETURN(const FileStatus there, StatOf(target));
      errno = EEXIST;
      if (there.kind == FileStatus::Kind::kAbsent || there.kind == FileStatus::Kind::kFolder)
        result = move(source, target, 0);
    }
    if (result == 0) return absl::OkStatus();
    if (errno == ELOOP) return target.Failed(absl::StrCat("rename ", Quote(source.shown()), " to"));
    const int error = errno == ENOTEMPTY || errno == ENOTDIR ? EEXIST : errno;
    return StorageError(error, absl::StrCat("rename ", Quote(source.shown()), " to"),
                        target.shown());
  }

  absl::Status Withhold(std::string_view path, uint32_t bits) override {
    if (bits == 0) return absl::OkStatus();
    const RootedPath place = WithoutLinks(path);
    const Descriptor fd = place.Open(O_PATH);
    struct stat status{};
    if (!fd.valid() || fstat(fd.get(), &status) != 0) return place.Failed("examine");
    if ((status.st_mode & bits) == 0 || S_ISLNK(status.st_mode)) return absl::OkStatus();
    // Some file systems have no modes, which matters only if it should not be read.
    const bool is_done =
        chmod(absl::StrCat("/proc/self/fd/", fd.get()).c_str(), status.st_mode & ~bits) == 0 ||
        (status.st_mode & bits & (S_IRGRP | S_IROTH)) == 0;
    return is_done ? absl::OkStatus() : place.Failed("restrict");
  }

  absl::Status Link(std::string_view from, std::string_view to) override {
    const RootedPath source = WithoutLinks(from);
    const RootedPath target = WithoutLinks(to);
    const int result = source.With([&](const char* first) {
      return target.With([&](const char* second) { return link(first, second); });
    });
    return result == 0 ? absl::OkStatus() : source.Failed("make a hard link to");
  }

  absl::StatusOr<std::unique_ptr<EnteredFolder>> Enter(std::string_view directory) override {
    return EnterFolder(root_, directory);
  }

  absl::Status Exchange(std::string_view a, std::string_view b) override {
    const RootedPath first = WithoutLinks(a);
    const RootedPath second = WithoutLinks(b);
    if (RenameWith(first, second, RENAME_EXCHANGE) == 0) return absl::OkStatus();
    const int error = RenameFlagRefused(errno) ? ENOSYS : errno;
    return StorageError(error, absl::StrCat("exchange ", Quote(first.shown()), " with"),
                        second.shown());
  }

  absl::Status Remove(std::string_view path) override {
    Refresh(path, Links::kRefuse, /*follows=*/false);
    return RemoveTree(path);
  }

  absl::StatusOr<bool> RemoveIfEmpty(std::string_view directory) override {
    const RootedPath place = WithoutLinks(directory);
    if (place.With(rmdir) == 0 || errno == ENOENT) return true;
    if (errno == ENOTEMPTY || errno == EEXIST) return false;
    return place.Failed("remove");
  }

  absl::StatusOr<std::unique_ptr<Lease>> TakeLease(std::string_view path) override {
    return TakeFolderLease(At(path));
  }

  absl::StatusOr<bool> IsLeased(std::string_view path) override {
    return IsFolderLeaseLive(Look(path));
  }

  StorageTraits traits() const override { return {.requests_at_once = kRequestsAtOnce}; }
  const CommitProtocol& commit_protocol() const override { return FolderCommit::Get(); }

 private:
  RootedPath At(std::string_view path) const { return {root_, path, links_}; }

  void Refresh(std::string_view path, Links links, bool follows) const {
    if (!coherent_.Holds(path, follows)) Revalidate(root_, path, links);
  }

  // For a path that another host may just have made, replaced or removed.
  RootedPath Look(std::string_view path) const {
    Refresh(path, links_, /*follows=*/true);
    return At(path);
  }
  RootedPath WithoutLinks(std::string_view path) const {
    Refresh(path, Links::kRefuse, /*follows=*/false);
    return {root_, path, Links::kRefuse};
  }

  absl::Status RemoveTree(std::string_view path) const {
    const RootedPath place(root_, path, Links::kRefuse);
    // ENOENT: someone else is removing it as well.
    if (place.With(unlink) == 0 || errno == ENOENT) return absl::OkStatus();
    // NFS only renames a file that is open on this host, and removes it when that is closed.
    if (errno == EBUSY && path.substr(path.rfind('/') + 1).starts_with(".nfs"))
      return absl::OkStatus();
    if (errno != EISDIR) return place.Failed("remove");
    std::vector<std::string> inner;
    absl::Status status = ForEachEntry(
        place, [&](int, const dirent& entry) { inner.push_back(JoinPath(path, entry.d_name)); });
    for (const std::string& one : inner) status.Update(RemoveTree(one));
    if (place.With(rmdir) != 0 && errno != ENOENT && errno != ENOTEMPTY && errno != EEXIST)
      status.Update(place.Failed("remove"));
    return status;
  }

  // `path` need not exist yet.
  absl::Status CheckCanCommit(const std::string& path) {
    const dev_t device = DeviceOf(path);
    if (device == fit_device_) return absl::OkStatus();
    std::ifstream mounts("/proc/self/mountinfo");
    TP_RETURN_IF_ERROR(
        InContext(absl::StrCat("cannot change ", Quote(path)), CheckMount(device, mounts)));
    fit_device_ = device;
    return absl::OkStatus();
  }

  std::string root_;
  Links links_;
  CoherentMount coherent_;
  std::atomic<dev_t> fit_device_ = 0;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Storage>> OpenFolderStorage(std::string_view root, Links links) {
  if (root.empty() || root.find('\0') != std::string_view::npos) {
    return absl::InvalidArgumentError(absl::StrCat(Quote(root), " is not the name of a folder"));
  }
  std::error_code error;
  fs::path path = fs::absolute(root, error);
  if (!error) Revalidate("/", path.native(), Links::kFollow);
  if (!error) path = fs::weakly_canonical(path, error);
  if (error) return StorageError(error.value(), "resolve", root);
  if (!path.has_filename()) path = path.parent_path();
  if (fs::exists(path, error) && !fs::is_directory(path, error)) {
    return StorageError(ENOTDIR, "use", root);
  }
  return std::make_shared<FolderStorage>(path, links);
}

}  // namespace tiepoint
