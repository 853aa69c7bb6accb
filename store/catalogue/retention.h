#ifndef TIEPOINT_STORE_CATALOGUE_RETENTION_H_
#define TIEPOINT_STORE_CATALOGUE_RETENTION_H_

#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue/listed.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

bool HasRule(const v1::Retention& retention);

// kInvalidArgument for a negative number, or for keep_best and best_metric without each other.
absl::Status CheckRetention(const v1::Retention& retention);

// Those of a line of commits, oldest first, that may be pruned. The newest, the newest without a
// NaN and the pinned never are. No rule keeps a rescued one, and without a rule all others are
// kept.
//
// kFailedPrecondition if no checkpoint has the metric of keep_best, since a misspelt name would
// otherwise cost the very ones that were meant to be kept.
absl::StatusOr<std::vector<const Listed*>> FindExpired(const Listing& ours,
                                                       const v1::Retention& retention);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_RETENTION_H_
