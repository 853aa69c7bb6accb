#ifndef TIEPOINT_STORE_ADMIN_OVERVIEW_H_
#define TIEPOINT_STORE_ADMIN_OVERVIEW_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/storage.h"
#include "tiepoint/v1/admin.pb.h"

namespace tiepoint {

// The name in a summary of the run that is the searched folder itself.
inline constexpr std::string_view kThisRun = ".";

// Is told how many folders have been looked at. A failure ends the search.
using SearchProgress = std::function<absl::Status(int64_t folders)>;

// The runs at any depth of a storage, sorted by name. The search enters no hidden folder, no
// checkpoint and no symbolic link. A folder that it may not read gets a summary with that failure.
absl::StatusOr<std::vector<v1::RunSummary>> SummariseRuns(const std::shared_ptr<Storage>& storage,
                                                          const SearchProgress& progress);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_ADMIN_OVERVIEW_H_
