#ifndef TIEPOINT_SERVER_COORDINATOR_CLEANER_H_
#define TIEPOINT_SERVER_COORDINATOR_CLEANER_H_

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/commit.h"

namespace tiepoint {

// Does what follows a job's commits on a thread of its own, so that a slow storage cannot hold up
// the verdict of a durable save. Failures become warnings. Use it from one thread.
class Cleaner {
 public:
  struct Task {
    std::unique_ptr<Attempt> attempt;  // committed
    std::string name;
    std::function<absl::Status()> prune;
    absl::Duration timeout;
  };

  explicit Cleaner(Catalogue run) : run_(std::move(run)) {}
  // Finishes all tasks, though without repeating a request that the store turns away.
  ~Cleaner();

  // Ends the attempt, prunes, and empties the trash.
  void Add(Task task);
  // Waits until only the trash is left to do, so that the run lists as it should.
  void AwaitPruned(absl::Duration limit);
  // Waits until the trash has been emptied too, so that its room is free.
  void AwaitIdle(absl::Duration limit);

 private:
  void Work();
  void Do(Task task);

  const Catalogue run_;
  absl::Mutex mutex_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  int unpruned_ ABSL_GUARDED_BY(mutex_) = 0;
  int unfinished_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;  // from the first task on
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_CLEANER_H_
