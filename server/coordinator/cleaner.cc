#include "server/coordinator/cleaner.h"

#include <string>
#include <thread>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/retry_scope.h"
#include "base/text.h"

namespace tiepoint {

Cleaner::~Cleaner() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  if (thread_.joinable()) thread_.join();
}

void Cleaner::Add(Task task) {
  if (!thread_.joinable()) thread_ = std::thread(&Cleaner::Work, this);
  const absl::MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  ++unpruned_;
  ++unfinished_;
}

void Cleaner::AwaitPruned(absl::Duration limit) {
  const auto pruned = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return unpruned_ == 0; };
  const absl::MutexLock lock(mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&pruned), limit);
}

void Cleaner::AwaitIdle(absl::Duration limit) {
  const auto idle = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return unfinished_ == 0; };
  const absl::MutexLock lock(mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&idle), limit);
}

void Cleaner::Work() {
  const auto has_news = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !tasks_.empty() || stopping_;
  };
  for (;;) {
    Task task;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&has_news));
      if (tasks_.empty()) return;
      task = std::move(tasks_.front());
      tasks_.pop_front();
    }
    Do(std::move(task));
  }
}

void Cleaner::Do(Task task) {
  const RetryScope retries({.timeout = task.timeout, .given_up = [this] {
                              const absl::MutexLock lock(mutex_);
                              return stopping_;
                            }});
  const auto warn = [&](const char* what, const absl::Status& status) {
    if (status.ok()) return;
    // The status code marks a repeat, as the messages differ from save to save in names and ids.
    run_.Warn(
        absl::StrCat(what, status.code()),
        absl::StrCat("saved ", Quote(task.name), ", but could not ", what, ": ", status.message()));
  };
  task.attempt.reset();
  warn("prune", task.prune());
  {
    const absl::MutexLock lock(mutex_);
    --unpruned_;
  }
  warn("remove the files of older checkpoints", EmptyTrash(run_));
  const absl::MutexLock lock(mutex_);
  --unfinished_;
}

}  // namespace tiepoint
