#include <memory>

#include "client/save/save_outcome.h"
#include "tiepoint/client/checkpointer.h"

namespace tiepoint {

PendingSave::PendingSave() : outcome_(std::make_shared<Outcome>()) {}

bool PendingSave::Done(absl::Duration limit) const {
  return outcome_->done.WaitForNotificationWithTimeout(limit);
}

absl::StatusOr<Info> PendingSave::Wait() const {
  outcome_->collected = true;
  outcome_->done.WaitForNotification();
  return outcome_->result;
}

void PendingSave::Cancel() const { outcome_->cancelled = true; }

}  // namespace tiepoint
