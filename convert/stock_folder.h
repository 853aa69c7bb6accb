#ifndef TIEPOINT_CONVERT_STOCK_FOLDER_H_
#define TIEPOINT_CONVERT_STOCK_FOLDER_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue/catalogue.h"

namespace tiepoint {

// Pruning another tool's checkpoint from a run in a folder. Only that tool's files go.
//
// 1. SetAside renames it to pruned-NAME-XXXXXXXX, from which nothing resumes.
// 2. Dissolve removes the tool's files, and gives what is left its old place, as the retirement of
//    one of our checkpoints does.
//
// After a crash, FindSetAside lists the folders for which step 2 is still due.

absl::Status SetAside(const Catalogue& run, const std::string& name);

// Of those whose names were `prefix` and a number. Release 2 also set a folder aside for a save of
// its name, as replaced-NAME-XXXXXXXX. That one is put back if no commit came.
absl::StatusOr<std::vector<std::string>> FindSetAside(const Catalogue& run,
                                                      const std::string& prefix);

// `files` are paths within `aside`. Only plain files are removed, and none through a link.
absl::Status Dissolve(const Catalogue& run, const std::string& aside,
                      const std::vector<std::string>& files);

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_STOCK_FOLDER_H_
