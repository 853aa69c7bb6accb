#ifndef TIEPOINT_CONVERT_STAGED_FOLDER_H_
#define TIEPOINT_CONVERT_STAGED_FOLDER_H_

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/storage.h"

namespace tiepoint {

// Gives `folder`, which must be absent or empty, the files that `write` makes and syncs. What
// somebody else puts there meanwhile is never replaced or removed. After a failure nothing of ours
// is left, not even the folders above it.
absl::Status WriteStagedFolder(const std::string& folder,
                               const std::function<absl::Status(Storage&)>& write);

// Moves the files of `staging`, a path within `folder`, into `folder`, except those that would make
// it a checkpoint. It replaces files of the same names, and earlier weights of the same format. A
// link that is in the way is moved aside and never followed. Returns the warnings.
absl::StatusOr<std::vector<std::string>> PublishOver(const std::filesystem::path& folder,
                                                     const std::string& staging, bool is_durable);

// Gives what lies at `path` a free name beside it, and returns the warning that says so.
absl::StatusOr<std::string> MoveAside(const std::filesystem::path& path);

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_STAGED_FOLDER_H_
