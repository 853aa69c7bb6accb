#ifndef TIEPOINT_STORE_FOLDER_ROOTED_PATH_H_
#define TIEPOINT_STORE_FOLDER_ROOTED_PATH_H_

#include <cerrno>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "base/posix.h"

namespace tiepoint {

// What to make of symbolic links below a root.
enum class Links {
  kFollow,  // for a user's own folder, such as one that points into a download cache
  kRefuse,  // for a daemon, whose clients must not reach what lies outside its root
};

// A path below a root, fit to be given to system calls. Where links are refused, its parent has
// been opened one component at a time, so a link that is swapped in later leads nowhere either.
class RootedPath {
 public:
  // Never fails by itself: a call on a place whose parent cannot be opened fails as that did.
  RootedPath(const std::string& root, std::string_view path, Links links);

  // The result of `call`, which takes the path and returns -1 and sets errno on a failure. It must
  // not follow a link in the last component.
  template <typename Call>
  int With(Call call) const {
    if (error_ == 0) return call(real_.c_str());
    errno = error_;
    return -1;
  }

  // Invalid, with errno set, on a failure.
  Descriptor Open(int flags) const;

  // Gives what was just made here the owner, group and permissions of its folder, as far as that is
  // allowed. Otherwise one visit by root, or under a strict umask, would lock a run's owner out.
  void ShareLikeParent(const Descriptor& made) const;

  // A storage error for errno.
  absl::Status Failed(std::string_view verb) const;

  const std::string& shown() const { return shown_; }

 private:
  std::string shown_;
  std::string real_;
  Descriptor parent_;
  int error_ = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FOLDER_ROOTED_PATH_H_
