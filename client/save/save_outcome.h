#ifndef TIEPOINT_CLIENT_SAVE_SAVE_OUTCOME_H_
#define TIEPOINT_CLIENT_SAVE_SAVE_OUTCOME_H_

#include <atomic>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "tiepoint/client/checkpointer.h"

namespace tiepoint {

// Shared by a PendingSave, its Checkpointer and the thread that saves.
struct PendingSave::Outcome {
  absl::Notification done;
  absl::StatusOr<Info> result;  // set before `done`
  std::atomic<bool> cancelled = false;
  std::atomic<bool> collected = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_SAVE_SAVE_OUTCOME_H_
