#include "server/preemption/job_line.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "store/catalogue/rollback.h"

namespace tiepoint {

using Clock = std::chrono::steady_clock;

JobLine::JobLine(Catalogue run, const v1::Join& first, bool may_save)
    : run_(std::move(run)),
      may_save_(may_save),
      claim_{absl::StrCat(
                 "a job of ", first.world_size(), first.world_size() == 1 ? " rank" : " ranks",
                 " with ", first.process().substr(0, 300), ", since ",
                 absl::FormatTime("%Y-%m-%d %H:%M:%S UTC", absl::Now(), absl::UTCTimeZone())),
             std::make_shared<TrainerPulse>()} {
  holding_.set_trains(first.trains());
  if (!first.has_resume()) return;
  if (first.resume().has_holding()) holding_ = first.resume().holding();
  resumes_ = holding_.trains() && holding_.term() > 0;
  if (!resumes_) earliest_ = Clock::now() + std::chrono::seconds(3);
}

void JobLine::TryHold() {
  const RetryScope retries({.timeout = absl::Seconds(10)});
  // A failure is ignored, as the job's first call meets it again.
  Hold(absl::InfiniteDuration(), [] { return false; }).IgnoreError();
}

absl::Status JobLine::Hold(absl::Duration timeout, const std::function<bool()>& is_wanted) {
  if (!holding_.trains() || !may_save_ || lease_ != nullptr) return absl::OkStatus();
  if (resumes_) return Keep(TrainerLease::Resume(run_, claim_, holding_.term()));
  for (; Clock::now() < earliest_; absl::SleepFor(absl::Milliseconds(50))) {
    if (!is_wanted()) return absl::AbortedError("the call has ended");
  }
  return Keep(TrainerLease::Take(run_, {claim_.who, claim_.pulse, timeout, is_wanted}));
}

absl::Status JobLine::Keep(absl::StatusOr<std::unique_ptr<TrainerLease>> taken) {
  TP_ASSIGN_OR_RETURN(lease_, std::move(taken));
  holding_.set_term(lease_->term());
  resumes_ = false;
  return absl::OkStatus();
}

absl::Status JobLine::SetTraining(bool trains) {
  holding_.set_trains(trains);
  resumes_ = false;
  // Take the new term without releasing the lease, or a job that is waiting would get in.
  if (trains && lease_ != nullptr && lease_->Check().ok()) return Keep(lease_->Succeed(claim_));
  lease_.reset();
  return absl::OkStatus();
}

absl::StatusOr<v1::Checkpoint> JobLine::RollBack(const v1::Reference& target,
                                                 const std::function<bool()>& is_wanted) {
  absl::StatusOr<v1::Checkpoint> latest =
      tiepoint::RollBack(run_, target, {claim_.who, claim_.pulse, std::nullopt, is_wanted}, lease_);
  if (lease_ != nullptr) holding_.set_term(lease_->term());
  if (!holding_.trains()) lease_.reset();
  return latest;
}

}  // namespace tiepoint
