#ifndef TIEPOINT_SERVER_PREEMPTION_JOB_LINE_H_
#define TIEPOINT_SERVER_PREEMPTION_JOB_LINE_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/trainer_lease.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// A job's hold on its run's line, if it is a trainer. Use it from one thread.
class JobLine {
 public:
  JobLine(Catalogue run, const v1::Join& first, bool may_save);

  const std::shared_ptr<TrainerPulse>& pulse() const { return claim_.pulse; }
  const v1::Holding& holding() const { return holding_; }
  // The term that the job's commits record: 0 unless it holds the line.
  int64_t term() const { return lease_ == nullptr ? 0 : lease_->term(); }

  // Takes the line if the job is a trainer without it, and nobody has to be waited for.
  void TryHold();
  // The same, and waits as TrainerLease::Take does.
  absl::Status Hold(absl::Duration timeout, const std::function<bool()>& is_wanted);
  // Makes the job a trainer, whose next Hold takes a new term, or with false, no trainer.
  absl::Status SetTraining(bool trains);
  absl::StatusOr<v1::Checkpoint> RollBack(const v1::Reference& target,
                                          const std::function<bool()>& is_wanted);

  // As in TrainerLease. They pass for a job that holds nothing.
  absl::Status Check() const { return lease_ == nullptr ? absl::OkStatus() : lease_->Check(); }
  absl::Status Announce(std::string_view name, std::string_view attempt) {
    return lease_ == nullptr ? absl::OkStatus() : lease_->Announce(name, attempt);
  }

 private:
  absl::Status Keep(absl::StatusOr<std::unique_ptr<TrainerLease>> taken);

  const Catalogue run_;
  const bool may_save_;
  const TrainerLease::Claim claim_;
  v1::Holding holding_;
  // The job had its term under an earlier coordinator, and is to resume that term.
  bool resumes_ = false;
  // The job does not take the line before this time. After a daemon's restart, the trainer that it
  // was waiting for may be reconnecting too.
  std::chrono::steady_clock::time_point earliest_;
  std::unique_ptr<TrainerLease> lease_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_PREEMPTION_JOB_LINE_H_
