#ifndef TIEPOINT_SERVER_WRITER_SHARE_REPORTER_H_
#define TIEPOINT_SERVER_WRITER_SHARE_REPORTER_H_

#include <chrono>
#include <functional>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "tiepoint/v1/roster.pb.h"

namespace tiepoint {

// Tells the coordinator how a share is getting on, in few messages. Threads may share it.
class ShareReporter {
 public:
  // Sends a message to the coordinator, without blocking.
  using Notify = std::function<void(v1::EnlistRequest)>;

  ShareReporter(Notify notify, std::chrono::milliseconds interval)
      : notify_(std::move(notify)), interval_(interval) {}

  void Add(const v1::Written& written);
  // Call it often. Once an interval has passed it reports what was written, or if nothing was,
  // which ranks are awaited.
  void Tick(absl::FunctionRef<std::vector<int>()> awaited_ranks);
  void Flush();

 private:
  void FlushLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Notify notify_;
  const std::chrono::milliseconds interval_;
  // Only Tick uses these.
  std::chrono::steady_clock::time_point last_tick_ = std::chrono::steady_clock::now();
  std::vector<int> told_awaited_;

  absl::Mutex mutex_;
  v1::EnlistRequest held_ ABSL_GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point last_added_ ABSL_GUARDED_BY(mutex_);
  bool wrote_since_tick_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_WRITER_SHARE_REPORTER_H_
