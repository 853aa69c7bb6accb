#ifndef TIEPOINT_UI_TASK_H_
#define TIEPOINT_UI_TASK_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "convert/convert.h"
#include "json/to_json.h"

namespace tiepoint::ui {

// Long work that the page starts and then asks after. One piece runs at a time, so that clicks
// cannot pile reads onto the storage, and the last result is kept. Threads may share it.
class Task {
 public:
  using Work = std::function<absl::StatusOr<Json>(const Progress&)>;

  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  ~Task();

  // Gives up the work under way. `subject` says what the new work is about.
  void Start(std::string subject, Work work);
  // Null unless the last work was about `subject`. Otherwise it has `done` and `total`, and in the
  // end `result` or `error`.
  Json StateOf(const std::string& subject) const;

 private:
  void Stop() ABSL_EXCLUSIVE_LOCKS_REQUIRED(starting_);

  absl::Mutex starting_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::thread thread_ ABSL_GUARDED_BY(starting_);
  std::atomic<bool> is_given_up_ = false;
  mutable absl::Mutex mutex_;
  std::optional<std::string> subject_ ABSL_GUARDED_BY(mutex_);
  Json state_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint::ui

#endif  // TIEPOINT_UI_TASK_H_
