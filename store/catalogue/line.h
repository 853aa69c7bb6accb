#ifndef TIEPOINT_STORE_CATALOGUE_LINE_H_
#define TIEPOINT_STORE_CATALOGUE_LINE_H_

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "store/catalogue/lineage.h"
#include "store/catalogue/listed.h"

namespace tiepoint {

// The order of a run's commits, and which of them a job resumes from. Everything that needs to know
// asks here: `latest`, retention, followers, mirrors, rescues and the integrations.
//
// The run's *line* is its own commits, rescues included, in order, without the abandoned ones. In a
// run that has only copies, such as a mirror, those are its line.
//
// A commit is *abandoned* if it came after the target of a rollback, and before that rollback, or
// if it is a rescue that lost a race with what voids it. It is *diverged* if divergence.h has found
// it so, unless a rollback to it has accepted that. Otherwise it is *sound*.
//
// *Latest* is the newest sound commit on the line. An average is on no line, unless the run has
// nothing but averages.

// Listings sort by this. The unreadable come first, then other runs' commits by the time of the
// last from each run, and then the run's own. Within one run, the order is that of the commits.
using Position = std::tuple<int, int64_t, int64_t, int64_t>;
std::vector<Position> PositionsOf(const Listing& listing, const Lineage& lineage);

// Sets the name, origin, copied, abandoned, diverged and on_line of each of `found`, which may hold
// nulls, and returns them in order. One that has these already stays the same object.
Listing Arrange(Listing& found, const Lineage& lineage);
// Whether Arrange needs the rest of the run to judge this one, apart from on_line.
bool DependsOnOthers(const Listed& checkpoint);

// The rest takes what Arrange has returned.

inline bool IsSound(const v1::Checkpoint& checkpoint) {
  return checkpoint.has_manifest() && !checkpoint.abandoned() && checkpoint.diverged().empty();
}
// Whether it has an optimizer's state or `extra`, and so more than weights.
bool HasTrainingState(const v1::Manifest& manifest);
int64_t TrainingStateSize(const v1::Manifest& manifest);
// Null, unless a job that resumed from Latest(listing, true) would go back behind a commit only
// because that has been stripped. Then it is the newest such commit.
const Listed* StrippedInTheWay(const Listing& listing);
// Null if there is none. If the line has no sound commit, it is the newest sound copy, such as the
// one that the run was started from.
const Listed* Latest(const Listing& listing, bool with_state = false);
// What somebody could take for newer than `latest`, which may be null: diverged commits and copies.
Listing PassedOver(const Listing& listing, const Listed* latest);

// The commits on the line that come after `earlier`, of which the sequence and the time count. It
// may have been pruned since, or be of a run that has been removed and begun again.
Listing CommitsAfter(const Listing& listing, const v1::Manifest& earlier);
// Whether the two are one commit, or copies or amendments of it.
bool IsSameCommit(const v1::Manifest& a, const v1::Manifest& b);

// What a v1::Rollback calls the run that committed this.
std::string LineOf(const Listed& checkpoint);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_LINE_H_
