#ifndef TIEPOINT_STORE_FOLDER_FOLDER_LEASE_H_
#define TIEPOINT_STORE_FOLDER_FOLDER_LEASE_H_

#include <memory>

#include "absl/status/statusor.h"
#include "store/folder/rooted_path.h"
#include "store/storage.h"

namespace tiepoint {

// The leases of a folder storage.
//
// A lease is a file whose holder renews its mtime, and it expires ten minutes after the last
// renewal. Waiting that long would keep a dead attempt's gigabytes on the disk while the restarted
// job needs the room. So the holder also locks the file and writes its kernel's boot id and the
// file's device into it: under that same kernel and mount, a free lock proves that it is dead.
// Locks are not trusted across hosts or mounts, as cluster file systems often have local ones.
absl::StatusOr<std::unique_ptr<Lease>> TakeFolderLease(RootedPath place);
absl::StatusOr<bool> IsFolderLeaseLive(const RootedPath& place);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FOLDER_FOLDER_LEASE_H_
