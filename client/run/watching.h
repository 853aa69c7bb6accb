#ifndef TIEPOINT_CLIENT_RUN_WATCHING_H_
#define TIEPOINT_CLIENT_RUN_WATCHING_H_

#include <cstdint>
#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/run/run_backend.h"

namespace tiepoint {

// What a follower and a mirror share.

// Calls `look` until it returns true: whenever the run's `watch` has news, and otherwise less and
// less often. It goes on for ever unless `wait` has a timeout, and bears with a lost connection for
// the run's own timeout.
absl::Status Poll(const RunBackend& run, CommitWatch& watch, const WaitOptions& wait,
                  absl::FunctionRef<absl::StatusOr<bool>()> look);

// Keeps the next few commits from being pruned, those that are yet to come too, so that none can
// slip by between two looks.
class MovingHold {
 public:
  // With a `count` of 0, it holds nothing.
  MovingHold(std::shared_ptr<RunBackend> run, int count) : run_(std::move(run)), count_(count) {}

  // Call it again now and then, to replace a lease that was lost.
  void MoveAfter(int64_t sequence);
  // The same, for the commit that is about to be read. It warns if that cannot be held.
  void MoveTo(const v1::Checkpoint& next);

 private:
  const std::shared_ptr<RunBackend> run_;
  const int count_;
  std::unique_ptr<Lease> lease_;
  int64_t after_ = -1;
};

// Warns of the checkpoints that cannot be read, and of the commits that have gone unread between
// `last`, which may be null, and each of `coming`.
void WarnOfLosses(const RunBackend& run, const RunListing& listing, const v1::Manifest* last,
                  const Listing& coming);

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_RUN_WATCHING_H_
