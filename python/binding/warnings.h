#ifndef TIEPOINT_PYTHON_BINDING_WARNINGS_H_
#define TIEPOINT_PYTHON_BINDING_WARNINGS_H_

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace tiepoint::python {

// A ConnectOptions::on_warning or on_event that keeps the messages. They arise on threads that must
// not wait for the GIL, and Python issues them when its call returns. Copies share the messages.
class WarningQueue {
 public:
  void operator()(const std::string& message) const {
    const absl::MutexLock lock(shared_->mutex);
    if (shared_->messages.size() < kMost) shared_->messages.push_back(message);
  }

  std::vector<std::string> Take() const {
    const absl::MutexLock lock(shared_->mutex);
    return std::exchange(shared_->messages, {});
  }

 private:
  // A store that is down can fill a log without end.
  static constexpr size_t kMost = 10'000;

  struct Shared {
    absl::Mutex mutex;
    std::vector<std::string> messages ABSL_GUARDED_BY(mutex);
  };

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace tiepoint::python

#endif  // TIEPOINT_PYTHON_BINDING_WARNINGS_H_
