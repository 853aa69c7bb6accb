#include "server/preemption/rescue_watch.h"

#include <algorithm>
#include <utility>

#include "base/retry_scope.h"
#include "store/names.h"

namespace tiepoint {

RescueWatch::RescueWatch(Catalogue run, const v1::Join& first, bool may_save)
    : run_(std::move(run)), may_save_(may_save), first_(first) {}

RescueRecord RescueWatch::Record(int round) const {
  return {run_, FingerprintOf(first_.stands_in_for().empty() ? job_ : first_.stands_in_for()),
          std::max(round, first_.rescue_round())};
}

void RescueWatch::NoteAllConnected(const std::string& job, bool all_connected) {
  using Holder = RescueRecord::Holder;
  job_ = job;
  lease_.reset();
  // Stand-ins of a later round take no lease, as the keeper that began that round holds one.
  const bool stands_in = !first_.stands_in_for().empty() && first_.rescue_round() == 0;
  if (!all_connected || !may_save_ || (!first_.rescued() && !stands_in)) return;
  // A failure to take the lease is ignored here. Opening the rescue then fails, and says so.
  const RetryScope retries({.timeout = absl::Seconds(10)});
  const Holder keepers = first_.stands_by() ? Holder::kOneKeeper : Holder::kKeepers;
  lease_ = Record().TakeLease(stands_in ? keepers : Holder::kJob).value_or(nullptr);
  // Reopen the record: after a daemon's restart, a job that came back sooner may have taken this
  // job for dead.
  if (!first_.stands_by()) Record().OpenIfBothAreAlive().IgnoreError();
}

}  // namespace tiepoint
