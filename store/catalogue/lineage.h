#ifndef TIEPOINT_STORE_CATALOGUE_LINEAGE_H_
#define TIEPOINT_STORE_CATALOGUE_LINEAGE_H_

#include <cstdint>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "store/catalogue/listed.h"
#include "store/storage.h"

namespace tiepoint {

// Tells a run's own line of commits from the checkpoints that people have put beside them, and
// numbers the next commit.
//
// Each commit records the id of its run, which the run keeps in its private folder. So a run that
// is copied or synced whole stays the same run. A commit of release 1 has no such id, and is the
// run's own if it has the name that it was saved under.
class Lineage {
 public:
  // Listings sort by this.
  using Position = std::tuple<int, int64_t, int64_t, bool>;

  // `run` is a path in the storage. Read it after the checkpoints, as a commit writes it before.
  static absl::StatusOr<Lineage> Read(Storage& storage, const std::string& run);

  // Whether this run committed it, under whatever name.
  bool Includes(const Listed& checkpoint) const;
  // As v1::Checkpoint::copied.
  bool IsCopy(const Listed& checkpoint) const;
  // Whether release 1 may have committed something newer than `sequence`.
  bool HasUnmarkedCommitAfter(int64_t sequence) const;

  // For each checkpoint. The unreadable come first, then other runs' lines by the time of their
  // last commits, and then the run's own. Within a line, the order is that of the commits.
  std::vector<Position> PositionsOf(const Listing& listing) const;

  // The id for a new commit. It makes one, durably, in a run that has none.
  absl::StatusOr<std::string> TakeRunId() const;
  // A number that nobody else has, above `floor` and all that were claimed.
  absl::StatusOr<int64_t> ClaimSequence(int64_t floor) const;

 private:
  Lineage(Storage& storage, std::string run) : storage_(&storage), run_(std::move(run)) {}

  absl::StatusOr<std::set<int64_t>> ListClaims() const;

  Storage* storage_;
  std::string run_;
  // Several, if the first saves raced or two runs were merged.
  std::vector<std::string> ids_;
  int64_t highest_claim_ = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_LINEAGE_H_
