#ifndef TIEPOINT_STORE_FOLDER_FILES_H_
#define TIEPOINT_STORE_FOLDER_FILES_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "store/storage.h"

namespace tiepoint {

// The files of a folder storage, by absolute path. They move aligned stretches with direct I/O
// where the file system offers it, and all else through the page cache.
absl::StatusOr<std::unique_ptr<ReadableFile>> OpenFolderFile(std::string path, Caching caching);
absl::StatusOr<std::unique_ptr<WritableFile>> CreateFolderFile(std::string path, int64_t size);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FOLDER_FILES_H_
