#include "store/folder_place.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "shard/errors.h"
#include "shard/text.h"
#include "store/storage.h"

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

Place::Place(const std::string& root, std::string_view path, Links links)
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

Descriptor Place::Open(int flags) const {
  if (parent_.valid()) flags |= O_NOFOLLOW;
  return Descriptor(With([&](const char* path) {
    const int fd = open(path, flags | O_CLOEXEC, 0666);
    if (fd < 0 && parent_.valid()) errno = ExplainRefusal(AT_FDCWD, path, errno);
    return fd;
  }));
}

absl::Status Place::Failed(std::string_view verb) const {
  if (errno != ELOOP || real_ == shown_) return StorageError(errno, verb, shown_);
  return WithKind(
      absl::PermissionDeniedError(absl::StrCat("cannot ", verb, " ", Quote(shown_),
                                               ": the daemon follows no symbolic link")),
      ErrorKind::kStorage);
}

}  // namespace tiepoint
