#ifndef TIEPOINT_CONVERT_STAGED_FOLDER_H_
#define TIEPOINT_CONVERT_STAGED_FOLDER_H_

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "store/storage.h"

namespace tiepoint {

// Gives `folder`, which must be absent or empty, the files that `write` makes and syncs. What
// somebody else puts there meanwhile is never replaced or removed. After a failure nothing of ours
// is left, not even the folders above it.
absl::Status WriteStagedFolder(const std::string& folder,
                               const std::function<absl::Status(Storage&)>& write);

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_STAGED_FOLDER_H_
