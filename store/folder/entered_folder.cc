#include "store/folder/entered_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "store/folder/folder_files.h"
#include "store/folder/network_mounts.h"
#include "store/folder/rooted_path.h"

namespace tiepoint {
namespace {

int Rename(const RootedPath& from, const RootedPath& to) {
  return from.With([&](const char* source) {
    return to.With([&](const char* target) { return rename(source, target); });
  });
}

// Reaches the folder through its descriptor, and never by its name.
class OpenDirectory : public EnteredFolder {
 public:
  OpenDirectory(std::string root, std::string_view directory, Descriptor folder)
      : root_(std::move(root)), directory_(directory), folder_(std::move(folder)) {}

  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(std::string_view inner) override {
    Revalidate(root_, JoinPath(directory_, inner), Links::kRefuse);
    return OpenFolderFile(Inner(inner), Caching::kCached);
  }

  absl::Status MoveIn(std::string_view outer, std::string_view inner, uint32_t withheld) override {
    const RootedPath source(root_, outer, Links::kRefuse);
    const RootedPath target = Inner(inner);
    const Descriptor file = source.Open(O_RDONLY);
    if (!file.valid()) return source.Failed("open");
    target.ShareLikeParent(file);
    // Some file systems have no modes, which matters only if the file should not be read.
    struct stat status{};
    if (fstat(file.get(), &status) != 0 ||
        (fchmod(file.get(), status.st_mode & ~withheld) != 0 &&
         (status.st_mode & withheld & (S_IRGRP | S_IROTH)) != 0)) {
      return source.Failed("restrict");
    }
    return Rename(source, target) == 0 ? absl::OkStatus() : Failed("replace", inner);
  }

  absl::Status MoveOut(std::string_view inner, std::string_view outer) override {
    Revalidate(root_, JoinPath(directory_, inner), Links::kRefuse);
    const RootedPath target(root_, outer, Links::kRefuse);
    return Rename(Inner(inner), target) == 0 ? absl::OkStatus() : Failed("remove", inner);
  }

  absl::Status SyncDirectory(std::string_view inner) override {
    const Descriptor directory = Inner(inner).Open(O_RDONLY | O_DIRECTORY);
    // EINVAL: this file system has no such call, and keeps its directories by its own means.
    const bool is_done = directory.valid() && (fsync(directory.get()) == 0 || errno == EINVAL);
    return is_done ? absl::OkStatus() : Failed("sync", inner);
  }

 private:
  RootedPath Inner(std::string_view path) const {
    return {absl::StrCat("/proc/self/fd/", folder_.get()), path, Links::kRefuse};
  }

  absl::Status Failed(std::string_view verb, std::string_view inner) const {
    const int error = errno;
    return StorageError(error, verb, JoinPath(JoinPath(root_, directory_), inner));
  }

  const std::string root_;
  const std::string directory_;
  const Descriptor folder_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<EnteredFolder>> EnterFolder(const std::string& root,
                                                           std::string_view directory) {
  Revalidate(root, directory, Links::kRefuse);
  const RootedPath place(root, directory, Links::kRefuse);
  Descriptor folder = place.Open(O_PATH | O_DIRECTORY);
  if (!folder.valid()) return place.Failed("enter");
  return std::make_unique<OpenDirectory>(root, directory, std::move(folder));
}

}  // namespace tiepoint
