#ifndef TIEPOINT_STORE_FOLDER_FOLDER_STORAGE_H_
#define TIEPOINT_STORE_FOLDER_FOLDER_STORAGE_H_

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "store/folder/rooted_path.h"
#include "store/storage.h"

namespace tiepoint {

// Storage in a folder, which need not exist yet. A relative `root` is resolved now, so changing
// the working directory later does no harm.
absl::StatusOr<std::shared_ptr<Storage>> OpenFolderStorage(std::string_view root,
                                                           Links links = Links::kFollow);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FOLDER_FOLDER_STORAGE_H_
