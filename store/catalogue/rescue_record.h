#ifndef TIEPOINT_STORE_CATALOGUE_RESCUE_RECORD_H_
#define TIEPOINT_STORE_CATALOGUE_RESCUE_RECORD_H_

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "store/catalogue/catalogue.h"

namespace tiepoint {

// What a run shows of one job whose last snapshot keepers may commit, so that the next job can wait
// for that, or make sure that it never happens. In kRescueFolder:
//
//   ID            is there for as long as the rescue may be committed
//   ID.job        a lease, while all of the job's ranks are connected
//   ID.keepers    a lease, while all of their stand-ins are
//   ID.try-A      holds the name of the checkpoint that the attempt A is about to commit
//   ID.failure    says why the rescue failed
//
// A rescue writes ID.try-A and then looks for ID. A fence removes ID and then recalls each
// ID.try-A. So one of the two always sees the other.
class RescueRecord {
 public:
  enum class Holder { kJob, kKeepers };

  RescueRecord(Catalogue run, std::string id) : run_(std::move(run)), id_(std::move(id)) {}

  const std::string& id() const { return id_; }

  absl::StatusOr<std::unique_ptr<Lease>> TakeLease(Holder holder) const;
  // kFailedPrecondition unless the job is seen to be alive in this run.
  absl::Status Open() const;
  absl::Status OpenIfBothAreAlive() const;
  // The job has ended, whatever its lease says. kAborted if the rescue has been fenced.
  absl::Status Begin() const;
  // Call it just before the commit. Likewise kAborted.
  absl::Status Announce(std::string_view name, std::string_view attempt) const;
  // A failure is left for the next job's warning, unless the rescue was fenced.
  void End(const absl::Status& outcome) const;

  // For another job. If this one is dead, it waits up to `timeout` for a rescue that may still
  // come, and then fences it and warns. It gives up without a fence once `is_wanted` returns false.
  // A job counts as alive once it has seemed so for `grace`. True if the record is done with.
  absl::StatusOr<bool> Settle(absl::Duration grace, absl::Duration timeout,
                              absl::FunctionRef<bool()> is_wanted) const;

  // kAborted once it has been fenced.
  absl::Status CheckOpen() const;

 private:
  std::string Path(std::string_view ending = "") const;
  absl::StatusOr<std::string> Read(const std::string& path) const;
  absl::Status Close() const;
  // Whether the rescue had been committed.
  absl::StatusOr<bool> Fence() const;

  Catalogue run_;
  std::string id_;
};

// Settles the records of all jobs but the one with the id `own`. True if none is left.
absl::StatusOr<bool> SettleRescues(const Catalogue& run, std::string_view own, absl::Duration grace,
                                   absl::Duration timeout, absl::FunctionRef<bool()> is_wanted);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_RESCUE_RECORD_H_
