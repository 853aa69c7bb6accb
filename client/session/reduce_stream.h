#ifndef TIEPOINT_CLIENT_SESSION_REDUCE_STREAM_H_
#define TIEPOINT_CLIENT_SESSION_REDUCE_STREAM_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "rpc/client_stream.h"
#include "rpc/connection.h"
#include "tiepoint/client/options.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// One rank's place in its job.
struct JobPlace {
  Connection connection;
  v1::ReduceRequest::Hello hello;  // without a topic
  int world_size = 1;
  bool comes_back = false;  // the coordinator is a daemon
  absl::Duration timeout;
};

// A rank's side of one topic of the Reduce call. A thread of its own keeps the stream up, so it
// goes on whatever the rank's other threads do. A rank that is alone has no stream and no thread.
// Threads may share it.
class ReduceStream {
 public:
  // The thread calls `on_news`, if set, after each message and at least every kPollInterval.
  ReduceStream(JobPlace place, v1::ReduceRequest::Topic topic,
               std::function<void(ReduceStream&)> on_news = nullptr);
  ~ReduceStream();

  void Contribute(const v1::Contribution& contribution);
  // The last round in which this rank has been asked for its contribution, and the last that ended.
  uint64_t asked() const;
  uint64_t ended() const;

  // Nothing while the round is open. A failure if it was given up, or if the coordinator is gone.
  std::optional<absl::StatusOr<v1::Reduced>> ResultOf(uint64_t round) const;
  // Waits until the round is no longer open. It fails only at the timeout or by an interrupt.
  absl::Status Await(uint64_t round, const WaitOptions& wait) const;

 private:
  using Stream = ClientStream<v1::ReduceRequest, v1::ReduceResponse>;

  void KeepUp(const std::function<void(ReduceStream&)>& on_news);
  void Open() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Record(const v1::Reduced& reduced) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const JobPlace place_;
  const v1::ReduceRequest::Topic topic_;
  WakeSignal wake_;

  mutable absl::Mutex mutex_;
  std::unique_ptr<Stream> stream_ ABSL_GUARDED_BY(mutex_);
  v1::ReduceRequest last_sent_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, v1::Reduced> results_ ABSL_GUARDED_BY(mutex_);  // the last few
  uint64_t asked_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t ended_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status gone_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_SESSION_REDUCE_STREAM_H_
