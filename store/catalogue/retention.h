#ifndef TIEPOINT_STORE_CATALOGUE_RETENTION_H_
#define TIEPOINT_STORE_CATALOGUE_RETENTION_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue/listed.h"

namespace tiepoint {

// What retention keeps. Every save, rescue, mirror and integration prunes by this.
//
// - Always: the pinned, the latest, and each sound commit with training state until a newer one has
//   at least half as much.
// - Of the sound saves: those that any rule names, and with no rule, all.
// - A sound rescue counts towards no rule, so a crash loop cannot push the saves out. It goes at
//   the first prune after a newer sound commit that holds as much.
// - Diverged, abandoned and damaged commits count towards no rule. They go once keep_last newer
//   sound saves exist. Of a series of diverged ones, only the first and the newest stay that long.

// Whether any rule prunes. keep_state does not.
bool HasRule(const v1::Retention& retention);
inline bool PrunesOrStrips(const v1::Retention& retention) {
  return HasRule(retention) || retention.keep_state() > 0;
}

// kInvalidArgument for a negative number, or for keep_best and best_metric without each other.
absl::Status CheckRetention(const v1::Retention& retention);

// Whether rescues count towards the rules. They do when a save has found no room.
enum class Rescues { kDoNotCount, kCountAsSaves };

// Those of one run's commits, oldest first, that may be pruned.
//
// kFailedPrecondition if no checkpoint has the metric of keep_best, since a misspelt name would
// otherwise cost the very ones that were meant to be kept.
absl::StatusOr<Listing> FindExpired(Listing commits, const v1::Retention& retention,
                                    Rescues rescues = Rescues::kDoNotCount);

// Those of one run's commits, oldest first, that keep_state strips: the ones that are older than
// that many sound saves with training state, and not pinned. As above, a rescue does not count.
Listing FindStrippable(Listing commits, const v1::Retention& retention);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_RETENTION_H_
