#ifndef TIEPOINT_SNAPSHOT_RESCUE_RULE_H_
#define TIEPOINT_SNAPSHOT_RESCUE_RULE_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "store/catalogue/catalogue.h"
#include "tiepoint/shard/state.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// When a snapshot is committed.
//
// However a job ends, its keepers commit the newest snapshot that all ranks have finished. There
// are three exceptions:
//
// 1. The same job has since committed a sound save of all that the snapshot holds.
// 2. A rollback, or a load into the state that it was taken from, has voided it.
// 3. A later trainer has committed a sound checkpoint.
//
// Equal names and steps prove nothing. Each rank notes what it knows of the first two in a
// v1::SavesSoFar, and the keepers' coordinator joins those notes and looks at the run.

// What a snapshot or a save holds on one rank, and where that came from.
class Inventory {
 public:
  static Inventory Of(const State& state);

  // For exception 1: whether this has every tensor and every entry of `extra` that `other` has.
  bool Includes(const Inventory& other) const;
  // For exception 2: whether a load into `destination` writes to the memory that this came from.
  // Memory without an address cannot be told apart, and is taken to be the same.
  bool IsOverwrittenBy(const Inventory& destination) const;

 private:
  std::vector<size_t> names_;  // as hashes
  std::vector<const void*> addresses_;
  bool has_indirect_memory_ = false;
};

// The snapshots to try, in order: a second is the fallback if the first turns out to be unfit.
// There is a request from each rank. `committed` has those of the reported attempts that were
// committed, each with whether it is sound.
std::vector<uint64_t> ChooseSnapshots(const std::vector<const v1::Rescue*>& requests,
                                      const std::map<std::string, bool>& committed);

// Whether a save has failed for what the ranks hold, so that a later try would too.
bool CouldNeverBeSaved(const absl::Status& failure);

// kAborted, saying why, if a rollback or a later trainer has voided the snapshots of this term.
absl::Status CheckSnapshotStands(const Catalogue::Scanned& run, int64_t term);

}  // namespace tiepoint

#endif  // TIEPOINT_SNAPSHOT_RESCUE_RULE_H_
