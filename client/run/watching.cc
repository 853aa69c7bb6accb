#include "client/run/watching.h"

#include <algorithm>
#include <chrono>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/session/stall_timer.h"
#include "rpc/status.h"

namespace tiepoint {

absl::Status Poll(const RunBackend& run, CommitWatch& watch, const WaitOptions& wait,
                  absl::FunctionRef<absl::StatusOr<bool>()> look) {
  using Clock = std::chrono::steady_clock;
  RetryLimit limit = RetryLimitOf(wait, run.timeout(), run.log());
  limit.timeout = run.timeout();
  const RetryScope retries(std::move(limit));
  StallTimer timer(wait, absl::InfiniteDuration());
  Clock::time_point reached = Clock::now();
  for (absl::Duration pause = absl::Milliseconds(10);;
       pause = std::min(pause * 1.2, absl::Seconds(1))) {
    const Clock::time_point start = Clock::now();
    const absl::StatusOr<bool> found = look();
    if (found.value_or(false)) return absl::OkStatus();
    const Clock::time_point end = Clock::now();
    if (found.ok()) reached = end;
    if (!found.ok() &&
        (!IsConnectionLost(found.status()) || absl::FromChrono(start - reached) > run.timeout()))
      return found.status();
    // A long run takes longer to look at, and is looked at less often.
    const absl::Duration rest =
        std::clamp(50 * absl::FromChrono(end - start), pause, absl::Seconds(2));
    while (absl::FromChrono(Clock::now() - end) < rest) {
      TP_RETURN_IF_ERROR(timer.CheckInterrupt());
      if (timer.Idle() > timer.timeout()) {
        return absl::DeadlineExceededError(absl::StrCat("no new checkpoint appeared in ",
                                                        Quote(run.target()), " for ",
                                                        absl::FormatDuration(timer.timeout())));
      }
      if (watch.Wait(std::min({rest, kPollInterval, timer.timeout()}))) break;
    }
  }
}

void MovingHold::MoveAfter(int64_t sequence) {
  if (count_ == 0 ||
      (std::exchange(after_, sequence) == sequence && lease_ != nullptr && !lease_->lost()))
    return;
  const RetryScope retries({.timeout = run_->timeout()});
  v1::HoldRequest request;
  request.set_after(sequence);
  request.set_count(count_);
  lease_ = run_->Hold(std::move(request));
}

void MovingHold::MoveTo(const v1::Checkpoint& next) {
  MoveAfter(next.manifest().sequence() - 1);
  if (count_ == 0 || lease_ != nullptr) return;
  run_->warn()("follower", absl::StrCat("cannot write a lease beside ", Quote(next.path()),
                                        ", so checkpoints may be pruned before they are read"));
}

void WarnOfLosses(const RunBackend& run, const RunListing& listing, const v1::Manifest* last,
                  const Listing& coming) {
  // Rollbacks have numbers too, and a commit is numbered above the copies in its run.
  std::set<int64_t> known = {0};
  for (const v1::Rollback& rollback : listing.rollbacks) known.insert(rollback.sequence());
  for (const auto& one : listing.checkpoints) {
    known.insert(one->manifest().sequence());
    if (one->summary.has_manifest()) continue;
    run.warn()(one->summary.path(), absl::StrCat("skipped ", Quote(one->summary.path()), ": ",
                                                 one->summary.damage().message()));
  }
  for (const auto& next : coming) {
    const v1::Manifest* before = std::exchange(last, &next->manifest());
    if (before == nullptr || (!before->run_id().empty() && before->run_id() != last->run_id()))
      continue;
    const int64_t missed = last->sequence() -
                           std::max(before->sequence(), *std::prev(known.find(last->sequence()))) -
                           1;
    if (missed <= 0) continue;
    run.warn()(
        absl::StrCat("before ", last->id()),
        absl::StrCat("skipped up to ", missed, missed == 1 ? " commit" : " commits", " before ",
                     Quote(next->summary.path()), ": pruned or replaced while unread"));
  }
}

}  // namespace tiepoint
