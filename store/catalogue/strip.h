#ifndef TIEPOINT_STORE_CATALOGUE_STRIP_H_
#define TIEPOINT_STORE_CATALOGUE_STRIP_H_

#include "absl/status/statusor.h"
#include "store/catalogue/catalogue.h"
#include "store/format/verify.h"

namespace tiepoint {

// Removes a checkpoint's optimizer state and `extra`, and returns it as it is then. It keeps its
// name, its place in the run and all that belongs to its models. Whenever this fails or is killed,
// the checkpoint is whole or stripped, and a second call finishes the work. One that has no
// training state is left as it is. The caller should then empty the trash.
//
// kFailedPrecondition if it is pinned, or a job would resume from it. kAborted while it is read.
absl::StatusOr<v1::Checkpoint> Strip(const Catalogue& run, const v1::Reference& wanted,
                                     const ProgressFn& progress);

// The stripped checkpoints whose removed files may still be there.
absl::StatusOr<Listing> FindUnfinishedStrips(const Catalogue& run);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_STRIP_H_
