#include "base/parallel.h"

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/retry_scope.h"

namespace tiepoint {

absl::Status ParallelFor(size_t count, int workers,
                         absl::FunctionRef<absl::Status(size_t index, int worker)> task,
                         const std::function<absl::Status()>& poll) {
  workers = static_cast<int>(std::min<size_t>(workers, count));
  absl::Mutex mutex;
  absl::Status status;
  size_t next = 0;
  int running = workers;

  RetryLimit limit = RetryScope::Current();
  limit.given_up = [&, by_caller = limit.given_up] {
    if (by_caller()) return true;
    const absl::MutexLock lock(mutex);
    return !status.ok();
  };
  const auto work = [&](int worker) {
    const RetryScope scope(limit);
    const absl::MutexLock lock(mutex);
    while (status.ok() && next < count) {
      const size_t index = next++;
      mutex.unlock();
      const absl::Status result = task(index, worker);
      mutex.lock();
      status.Update(result);
    }
    --running;
  };
  std::vector<std::thread> threads;
  threads.reserve(workers);
  for (int worker = 0; worker < workers; ++worker) threads.emplace_back(work, worker);

  const auto finished = [&] { return running == 0; };
  const auto finishes_soon = [&] {
    const absl::MutexLock lock(mutex);
    return mutex.AwaitWithTimeout(absl::Condition(&finished), absl::Milliseconds(50));
  };
  while (poll && !finishes_soon()) {
    const absl::Status result = poll();
    const absl::MutexLock lock(mutex);
    status.Update(result);
  }
  for (std::thread& thread : threads) thread.join();
  return status;
}

void YieldToTraining() {
  // On Linux, each thread has a nice value of its own.
  [[maybe_unused]] const int value = nice(10);
}

}  // namespace tiepoint
