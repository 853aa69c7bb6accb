#ifndef TIEPOINT_SERVER_COORDINATOR_AGREEMENT_H_
#define TIEPOINT_SERVER_COORDINATOR_AGREEMENT_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/coordinator/collective.h"

namespace tiepoint {

// The Save in the request for a save, a check or a stage of a rescue.
inline const v1::Save& SaveOf(const v1::Arrive& request) {
  if (request.has_rescue()) return request.rescue().save();
  return request.has_check() ? request.check() : request.save();
}

// One request out of what all ranks have brought to a call. Each gives a mismatch error, naming the
// ranks, for what must be equal and is not.

absl::Status CheckSamePurpose(const std::vector<Arrival>& arrivals);
absl::StatusOr<v1::Save> JoinSaveOptions(const std::vector<Arrival>& arrivals);
absl::StatusOr<std::string> JoinFlags(const std::vector<Arrival>& arrivals);

// Fills in Verdict.gathered, or gives kResourceExhausted.
absl::Status JoinGathered(const std::vector<Arrival>& arrivals, v1::Verdict& verdict);

// As Verdict.host_message, by rank. None if no rank gives one.
std::vector<std::string> HostMessagesOf(const std::vector<Arrival>& arrivals);

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_AGREEMENT_H_
