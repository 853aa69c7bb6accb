#ifndef TIEPOINT_STORE_CATALOGUE_ROLLBACK_H_
#define TIEPOINT_STORE_CATALOGUE_ROLLBACK_H_

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/trainer_lease.h"

namespace tiepoint {

// A rollback makes its target the latest, abandons the commits after it, and voids every earlier
// snapshot. It deletes nothing, and is one durable step: the record that line.h reads.

// Returns the new latest. It takes a term, so it is refused while another trainer holds the line.
absl::StatusOr<v1::Checkpoint> RollBack(const Catalogue& run, const v1::Reference& target);
// For a job. Its `lease`, which is null unless it is the trainer, becomes that of the new term.
absl::StatusOr<v1::Checkpoint> RollBack(const Catalogue& run, const v1::Reference& target,
                                        const TrainerLease::Claim& claim,
                                        std::unique_ptr<TrainerLease>& lease);

// For a trainer that has resumed from `target`, before each of its commits. Before the first, it
// rolls back to that checkpoint and warns, unless it is the latest or has diverged.
absl::Status RollBackOnce(const Catalogue& run, const v1::Reference& target, int64_t term);

// For a mirror.
absl::Status CopyRollback(const Catalogue& run, const v1::Rollback& rollback);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_ROLLBACK_H_
