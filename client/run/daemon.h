#ifndef TIEPOINT_CLIENT_RUN_DAEMON_H_
#define TIEPOINT_CLIENT_RUN_DAEMON_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "rpc/wire.h"
#include "tiepoint/client/options.h"
#include "tiepoint/v1/admin.pb.h"

namespace tiepoint {

// The admin calls that concern a whole daemon and no one run.
absl::StatusOr<std::vector<std::string>> ListDaemonRuns(const Address& daemon,
                                                        const ConnectOptions& options);
absl::StatusOr<std::vector<v1::SaveProgress>> ListDaemonSaves(const Address& daemon,
                                                              const ConnectOptions& options);

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_RUN_DAEMON_H_
