#ifndef TIEPOINT_STORE_CATALOGUE_RESCUE_RECORD_H_
#define TIEPOINT_STORE_CATALOGUE_RESCUE_RECORD_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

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
//   ID.keepers-K  a lease of a keeper that stands by, in case a host is lost
//   ID.round-N    the keepers have begun again without a lost host, which ends the round N - 1
//   ID.offer-N    tells the job's user where the round N serves the snapshot from memory
//   ID.try-A      holds the name of the checkpoint that the attempt A is about to commit
//   ID.failure    says why the rescue failed
//
// A rescue writes ID.try-A and then looks for ID and for a later round. A fence removes ID, or
// begins a later round, and then recalls each ID.try-A. So one of the two always sees the other.
class RescueRecord {
 public:
  enum class Holder { kJob, kKeepers, kOneKeeper };
  enum class Standing { kJobLives, kPending, kOver };

  RescueRecord(Catalogue run, std::string id, int round = 0)
      : run_(std::move(run)), id_(std::move(id)), round_(round) {}

  // Those of all jobs but the one with the id `own`, each in its last round.
  static absl::StatusOr<std::vector<RescueRecord>> OfOthers(const Catalogue& run,
                                                            std::string_view own);

  const std::string& id() const { return id_; }

  // For the job and its keepers.

  absl::StatusOr<std::unique_ptr<Lease>> TakeLease(Holder holder) const;
  // kFailedPrecondition unless the job is seen to be alive in this run.
  absl::Status Open() const;
  absl::Status OpenIfBothAreAlive() const;
  // kAborted once the rescue has been fenced. So are Begin, TakeOver and Announce.
  absl::Status CheckOpen() const;
  // Notes that the job has ended, whatever its lease says.
  absl::Status Begin() const;
  // Begins this round. Of several keepers that try, one does. True if an earlier one has committed.
  absl::StatusOr<bool> TakeOver() const;
  // Call it just before the commit.
  absl::Status Announce(std::string_view name, std::string_view attempt) const;
  absl::Status WriteOffer(std::string_view offer) const;
  // A failure is left for the next job's warning, unless the rescue was fenced.
  void End(const absl::Status& outcome) const;

  // For another job.

  absl::StatusOr<Standing> Look() const;
  // When its keepers last renewed a lease, by the storage's clock.
  absl::StatusOr<absl::Time> LastRenewal() const;
  // Nothing if there is none, or if it is another user's.
  std::optional<std::string> ReadOffer() const;
  // Makes sure that it commits nothing more, and removes it. If that costs a snapshot it warns,
  // with `cause` unless the keepers have left one.
  absl::Status Settle(std::string_view cause) const;

 private:
  std::string Path(std::string_view ending = "") const;
  absl::StatusOr<std::string> Read(const std::string& path) const;
  // The paths of its files whose endings begin so.
  absl::StatusOr<std::vector<std::string>> PathsOf(std::string_view ending) const;
  absl::Status RemoveAll(std::string_view ending) const;
  absl::StatusOr<bool> IsThere(std::string_view ending) const;
  absl::Status Close() const;

  Catalogue run_;
  std::string id_;
  int round_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_RESCUE_RECORD_H_
