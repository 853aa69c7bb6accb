#ifndef TIEPOINT_CLIENT_RUN_MANY_RUNS_H_
#define TIEPOINT_CLIENT_RUN_MANY_RUNS_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "rpc/wire.h"
#include "store/admin/overview.h"
#include "tiepoint/client/options.h"
#include "tiepoint/v1/admin.pb.h"

namespace tiepoint {

// The calls that concern many runs: those of a daemon, or those below a folder or a prefix.

absl::StatusOr<std::vector<std::string>> ListDaemonRuns(const Address& daemon,
                                                        const ConnectOptions& options);
absl::StatusOr<std::vector<v1::SaveProgress>> ListDaemonSaves(const Address& daemon,
                                                              const ConnectOptions& options);

// As in overview.h, for any target. `progress` is not told of a daemon's search.
absl::StatusOr<std::vector<v1::RunSummary>> SummariseRunsOf(std::string_view target,
                                                            const ConnectOptions& options,
                                                            const SearchProgress& progress);
// The target of the run that has this name in those summaries.
std::string TargetOfRun(std::string_view target, std::string_view name);

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_RUN_MANY_RUNS_H_
