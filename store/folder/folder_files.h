#ifndef TIEPOINT_STORE_FOLDER_FOLDER_FILES_H_
#define TIEPOINT_STORE_FOLDER_FOLDER_FILES_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "store/folder/rooted_path.h"
#include "store/storage.h"

namespace tiepoint {

// The files of a folder storage. Aligned reads and writes go past the page cache where the file
// system allows that, and the rest go through it.
absl::StatusOr<std::unique_ptr<ReadableFile>> OpenFolderFile(const RootedPath& place,
                                                             Caching caching);
absl::StatusOr<std::unique_ptr<WritableFile>> CreateFolderFile(const RootedPath& place,
                                                               int64_t size);
absl::StatusOr<std::unique_ptr<WritableFile>> ReopenFolderFile(const RootedPath& place,
                                                               int64_t size);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FOLDER_FOLDER_FILES_H_
