// Where a folder on a network's file system differs from one on a local disk.

#ifndef TIEPOINT_STORE_FOLDER_NETWORK_MOUNTS_H_
#define TIEPOINT_STORE_FOLDER_NETWORK_MOUNTS_H_

#include <sys/types.h>

#include <istream>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "store/folder/rooted_path.h"

namespace tiepoint {

// An NFS client remembers for up to a minute what a name led to, or that it was absent, unless it
// learns that the name's folder has changed (nfs(5), "Directory entry caching"). After this call,
// `path` below the absolute `root` leads to what it does on the server. It costs up to one request
// for each name in it.
void Revalidate(const std::string& root, std::string_view path, Links links);

// Tells which paths below a root need no Revalidate. ceph-fuse lets the kernel remember no name,
// and its server takes back what a client has cached. There, Revalidate would only repeat each
// walk.
class CoherentMount {
 public:
  // `root` is absolute, and need not exist yet.
  explicit CoherentMount(std::string root);

  // False if the root is on any other mount, or if a link or a mount may lead `path` to one.
  // `follows` is whether the caller follows a link at its end.
  bool Holds(std::string_view path, bool follows) const;

 private:
  std::string root_;
  std::optional<dev_t> device_;
};

// The device of the nearest part of the absolute `path` that exists.
dev_t DeviceOf(const std::string& path);

// A storage error if `device` is a mounted bucket that cannot commit. No probe could tell, as such
// a mount answers every call as a disk would. `mounts` has the form of /proc/self/mountinfo.
absl::Status CheckMount(dev_t device, std::istream& mounts);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FOLDER_NETWORK_MOUNTS_H_
