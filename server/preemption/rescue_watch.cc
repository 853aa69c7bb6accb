#include "server/preemption/rescue_watch.h"

#include <utility>

#include "base/retry_scope.h"
#include "store/names.h"

namespace tiepoint {

RescueWatch::RescueWatch(Catalogue run, const v1::Join& first, bool may_save)
    : run_(std::move(run)),
      may_save_(may_save),
      has_keepers_(first.rescued()),
      stands_in_for_(first.stands_in_for()) {}

RescueRecord RescueWatch::Record() const {
  return {run_, FingerprintOf(stands_in_for_.empty() ? job_ : stands_in_for_)};
}

void RescueWatch::NoteAllConnected(const std::string& job, bool all_connected) {
  job_ = job;
  lease_.reset();
  if (!all_connected || !may_save_ || (!has_keepers_ && stands_in_for_.empty())) return;
  // Without it, opening the rescue fails and says so.
  const RetryScope retries({.timeout = absl::Seconds(10)});
  lease_ =
      Record()
          .TakeLease(has_keepers_ ? RescueRecord::Holder::kJob : RescueRecord::Holder::kKeepers)
          .value_or(nullptr);
  // Another job that was quicker to come back to a restarted daemon has taken this one for dead.
  Record().OpenIfBothAreAlive().IgnoreError();
}

void RescueWatch::SettleEarlier(absl::Duration timeout, absl::FunctionRef<bool()> is_wanted) {
  // The stand-ins of two jobs that die together must not wait for each other.
  if (all_settled_ || !may_save_ || !stands_in_for_.empty()) return;
  // A lease can outlast its job until the keepers have noticed, and a restart may be quicker.
  const absl::Duration grace =
      std::exchange(has_looked_, true) ? absl::ZeroDuration() : absl::Seconds(1);
  // A store that fails here fails the call too. On a read-only mount the job is only a reader.
  all_settled_ = SettleRescues(run_, Record().id(), grace, timeout, is_wanted).value_or(false);
}

}  // namespace tiepoint
