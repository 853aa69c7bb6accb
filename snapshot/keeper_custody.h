#ifndef TIEPOINT_SNAPSHOT_KEEPER_CUSTODY_H_
#define TIEPOINT_SNAPSHOT_KEEPER_CUSTODY_H_

#include <functional>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/session/session.h"
#include "snapshot/custody.h"

namespace tiepoint {

// Waits for the job's pending save, and then makes this call of its session.
using CheckCall = std::function<absl::Status(v1::Arrive, const Declaration&, const WaitOptions&)>;

// Two buffers that the rank shares with its host's keeper, which commits the last snapshot by the
// rule in rescue_rule.h. Collective.
absl::StatusOr<std::unique_ptr<Custody>> MakeKeeperCustody(Session& session,
                                                           std::string_view target,
                                                           const JobOptions& options,
                                                           CheckCall check);

}  // namespace tiepoint

#endif  // TIEPOINT_SNAPSHOT_KEEPER_CUSTODY_H_
