#ifndef TIEPOINT_STORE_CATALOGUE_PRUNING_H_
#define TIEPOINT_STORE_CATALOGUE_PRUNING_H_

#include <string_view>

#include "absl/status/status.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/retention.h"

namespace tiepoint {

// Removes or strips what retention.h does not keep, unless it is being read. Files that somebody
// else has put into a checkpoint stay where they are. Each function unlists, and the caller should
// then empty the trash.

// Among the run's own commits. One counts only once its Attempt has ended. `just_committed` is as
// for Catalogue::ListSettled.
absl::Status Prune(const Catalogue& run, const v1::Retention& retention,
                   std::string_view just_committed = {});
// For a save that has found no room. False if nothing could go.
bool PruneForRoom(const Catalogue& run, const v1::Retention& retention);
// Among the copies that a mirror has made of the run with this id.
absl::Status PruneMirrored(const Catalogue& run, const v1::Retention& retention,
                           std::string_view source);
// One checkpoint, for a caller with a rule of its own. It is no failure if the checkpoint is absent
// or is spared, as one that is pinned, copied or being read is.
absl::Status PruneNamed(const Catalogue& run, std::string_view name);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_PRUNING_H_
