#ifndef TIEPOINT_STORE_CATALOGUE_LINEAGE_H_
#define TIEPOINT_STORE_CATALOGUE_LINEAGE_H_

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue/listed.h"
#include "store/storage.h"

namespace tiepoint {

// What a run records about its commits beside the commits themselves: its ids, the sequence numbers
// that it has given out, and its rollbacks. line.h draws the conclusions.
//
// Each commit records the id of its run, which the run keeps in its private folder. So a run that
// is copied or synced whole stays the same run. A commit of release 1 has no such id, and is the
// run's own if it has the name that it was saved under.
class Lineage {
 public:
  // `run` is a path in the storage. Read it after the checkpoints, as a commit writes it before.
  static absl::StatusOr<Lineage> Read(Storage& storage, const std::string& run);

  // Whether this run committed it, under whatever name.
  bool Includes(const Listed& checkpoint) const;
  // Whether this line of a v1::Rollback is the run's own.
  bool IsOwnLine(std::string_view line) const;
  // Whether release 1 may have committed something newer than `sequence`.
  bool HasUnmarkedCommitAfter(int64_t sequence) const;
  // The highest sequence number that a commit or a rollback has claimed.
  int64_t last_sequence() const { return last_sequence_; }
  // Oldest first.
  const std::vector<v1::Rollback>& rollbacks() const { return rollbacks_; }

  // The id for a new commit. It makes one, durably, in a run that has none.
  absl::StatusOr<std::string> TakeRunId() const;
  // A number that nobody else has, above those of `present` and all that were claimed.
  absl::StatusOr<int64_t> ClaimSequence(const Listing& present) const;
  // Records a rollback in one durable step. After kOutcomeUnknown it may have been recorded.
  absl::Status Record(const v1::Rollback& rollback) const;

 private:
  Lineage(Storage& storage, std::string run) : storage_(&storage), run_(std::move(run)) {}

  absl::StatusOr<std::set<int64_t>> ListClaims() const;
  // Creates an empty file that nobody else would, durably.
  absl::Status MarkDurably(std::string_view folder, const std::string& name) const;

  Storage* storage_;
  std::string run_;
  // Several, if the first saves raced or two runs were merged.
  std::vector<std::string> ids_;
  int64_t last_sequence_ = 0;
  std::vector<v1::Rollback> rollbacks_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_LINEAGE_H_
