#include "store/folder/rooted_path.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "store/storage.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

// With O_DIRECTORY, the kernel reports a refused link as it does a plain file.
int ExplainRefusal(int directory, const char* name, int error) {
  struct stat status{};
  const bool is_link = error == ENOTDIR &&
                       fstatat(directory, name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
                       S_ISLNK(status.st_mode);
  return is_link ? ELOOP : error;
}

}  // namespace

RootedPath::RootedPath(const std::string& root, std::string_view path, Links links)
    : shown_(JoinPath(root, path)), real_(shown_) {
  if (links == Links::kFollow || path.empty()) return;
  const std::vector<std::string> components = absl::StrSplit(path, '/');
  parent_ = Descriptor(open(root.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!parent_.valid()) error_ = errno;
  for (size_t i = 0; error_ == 0 && i + 1 < components.size(); ++i) {
    const char* name = components[i].c_str();
    Descriptor next(openat(parent_.get(), name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    if (!next.valid()) error_ = ExplainRefusal(parent_.get(), name, errno);
    parent_ = std::move(next);
  }
  real_ = absl::StrCat("/proc/self/fd/", parent_.get(), "/", components.back());
}

Descriptor RootedPath::Open(int flags) const {
  if (parent_.valid()) flags |= O_NOFOLLOW;
  return Descriptor(With([&](const char* path) {
    const int fd = open(path, flags | O_CLOEXEC, 0666);
    if (fd < 0 && parent_.valid()) errno = ExplainRefusal(AT_FDCWD, path, errno);
    return fd;
  }));
}

void RootedPath::ShareLikeParent(const Descriptor& made) const {
  struct stat parent{};
  struct stat own{};
  const std::string above = real_.substr(0, real_.rfind('/') + 1);
  // In a sticky folder, such as /tmp, everybody keeps to their own.
  if (stat(above.c_str(), &parent) != 0 || fstat(made.get(), &own) != 0 ||
      (parent.st_mode & S_ISVTX) != 0) {
    return;
  }
  // On a network each change is a round trip, and mostly none is needed.
  const bool has_owner = own.st_uid == parent.st_uid && own.st_gid == parent.st_gid;
  // Only root may give a file away, and some file systems have no owners.
  if (!has_owner && fchown(made.get(), parent.st_uid, parent.st_gid) != 0) {
    [[maybe_unused]] const int grouped = fchown(made.get(), own.st_uid, parent.st_gid);
  }
  const mode_t mode = S_ISDIR(own.st_mode) ? (parent.st_mode & 02777) | S_IRWXU
                                           : (parent.st_mode & 0666) | S_IRUSR | S_IWUSR;
  if (!has_owner || (own.st_mode & 07777) != mode) fchmod(made.get(), mode);
}

absl::Status RootedPath::Failed(std::string_view verb) const {
  if (errno != ELOOP || real_ == shown_) return StorageError(errno, verb, shown_);
  return WithKind(absl::PermissionDeniedError(absl::StrCat("cannot ", verb, " ", Quote(shown_),
                                                           ": that would follow a symbolic link")),
                  ErrorKind::kStorage);
}

}  // namespace tiepoint
