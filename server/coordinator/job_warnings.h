#ifndef TIEPOINT_SERVER_COORDINATOR_JOB_WARNINGS_H_
#define TIEPOINT_SERVER_COORDINATOR_JOB_WARNINGS_H_

#include <memory>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/coordinator/collective.h"

namespace tiepoint {

// Brings warnings to a job's user, by way of rank 0. Those that it cannot be told go to the log.
// Threads may share it, and no call blocks.
class JobWarnings {
 public:
  // A daemon sets `always_log`: its log has other readers than the job, and so gets every warning.
  explicit JobWarnings(bool always_log) : always_log_(always_log) {}

  // Rank 0's stream, or null while it has none that takes warnings.
  void SetListener(std::shared_ptr<SessionOutbox> outbox);
  void Show(const std::string& message);
  // For the job's log. It is dropped if rank 0 cannot be told.
  void Log(const std::string& message);

 private:
  const bool always_log_;
  absl::Mutex mutex_;
  std::shared_ptr<SessionOutbox> listener_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_JOB_WARNINGS_H_
