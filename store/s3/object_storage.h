#ifndef TIEPOINT_STORE_S3_OBJECT_STORAGE_H_
#define TIEPOINT_STORE_S3_OBJECT_STORAGE_H_

#include <memory>

#include "store/s3/bucket.h"
#include "store/storage.h"

namespace tiepoint {

// Storage in an object store. A file that is created appears when it is finished, and is held in
// memory until then; large ones are uploads, which are reopened.
//
// A lease is an object that its holder rewrites every 20 s, and it expires after three minutes by
// the store's clock. The holder also binds an abstract socket, so that on its own host its death
// shows at once.
std::shared_ptr<Storage> MakeObjectStorage(std::shared_ptr<Bucket> bucket);

// Whether the holder of this lease may yet act: it has not released it, and is not seen to be dead.
// Unlike Storage::IsLeased, it is true however long ago the lease has expired.
absl::StatusOr<bool> MayHolderLive(Storage& storage, std::string_view lease);

// What lies beneath a storage that MakeObjectStorage has made, and no other.
Bucket& BucketOf(Storage& storage);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_S3_OBJECT_STORAGE_H_
