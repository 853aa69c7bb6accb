#include "ui/task.h"

#include <string>
#include <utility>

namespace tiepoint::ui {

Task::~Task() {
  const absl::MutexLock lock(starting_);
  Stop();
}

void Task::Stop() {
  is_given_up_ = true;
  if (thread_.joinable()) thread_.join();
  is_given_up_ = false;
}

void Task::Start(std::string subject, Work work) {
  const absl::MutexLock starting(starting_);
  Stop();
  {
    const absl::MutexLock lock(mutex_);
    subject_ = std::move(subject);
    state_ = {{"done", 0}, {"total", 0}};
  }
  thread_ = std::thread([this, work = std::move(work)] {
    absl::StatusOr<Json> result = work([this](int64_t done, int64_t total) {
      const absl::MutexLock lock(mutex_);
      state_ = {{"done", done}, {"total", total}};
      return is_given_up_ ? absl::CancelledError("given up") : absl::OkStatus();
    });
    const absl::MutexLock lock(mutex_);
    state_[result.ok() ? "result" : "error"] =
        result.ok() ? *std::move(result) : Json(result.status().message());
  });
}

Json Task::StateOf(const std::string& subject) const {
  const absl::MutexLock lock(mutex_);
  return subject == subject_ ? state_ : Json();
}

}  // namespace tiepoint::ui
