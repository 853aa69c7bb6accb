#ifndef TIEPOINT_CLIENT_LOAD_OPEN_HOLD_H_
#define TIEPOINT_CLIENT_LOAD_OPEN_HOLD_H_

#include <functional>
#include <memory>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "store/storage.h"

namespace tiepoint {

// Keeps an open checkpoint from being pruned for as long as it exists. Threads may share it.
class OpenHold {
 public:
  // Gives null if no lease can be had.
  using Take = std::function<std::unique_ptr<Lease>()>;

  explicit OpenHold(Take take) : take_(std::move(take)), lease_(take_()) {}

  // Takes a new lease if the last has been lost, as it is when a daemon restarts.
  void Renew() {
    const absl::MutexLock lock(mutex_);
    if (lease_ != nullptr && lease_->lost()) lease_ = take_();
  }

 private:
  const Take take_;
  absl::Mutex mutex_;
  std::unique_ptr<Lease> lease_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_LOAD_OPEN_HOLD_H_
