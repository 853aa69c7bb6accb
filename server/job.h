#ifndef TIEPOINT_SERVER_JOB_H_
#define TIEPOINT_SERVER_JOB_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/call.h"
#include "server/call_runner.h"
#include "tiepoint/v1/admin.pb.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// One launch of all ranks on one run. It matches up the ranks' calls, and has one thread that
// carries them out in order. Threads may share it.
class Job {
 public:
  Job(const v1::Join& first, std::unique_ptr<CallRunner> runner);
  // The job must have ended.
  ~Job();

  // Nothing if the rank belongs to a later launch with the same id. A rank given twice or another
  // world size is an error for that rank, and from then on for all.
  std::optional<absl::Status> Admit(const v1::Join& join, std::shared_ptr<SessionOutbox> outbox);

  // Takes an admitted rank's later messages. A failure should end its stream.
  absl::Status Receive(int rank, v1::AttendRequest request);
  // The rank's stream has ended. Unless it said Leave, it has died.
  void Disconnect(int rank);

  void Tick(absl::Duration elapsed);
  // Fails every call that can still fail, now and later.
  void Stop(const absl::Status& cause);
  // After Stop: waits for a commit that has begun.
  void AwaitEnd() const;

  // No rank is connected or expected.
  bool deserted() const;
  // Besides, its thread has no more to do.
  bool ended() const;
  std::vector<v1::SaveProgress> Saves() const;

 private:
  struct Member {
    std::shared_ptr<SessionOutbox> outbox;  // null once it has gone
    uint64_t next_call = 0;
    std::shared_ptr<Call> call;  // its last
    v1::Upload upload;
    std::shared_ptr<const std::string> layout;
  };

  absl::Status Arrive(int rank, v1::AttendRequest request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Depart(int rank) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Break(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunCalls(std::unique_ptr<CallRunner> runner);

  const std::string run_;
  const int world_size_;
  const bool id_is_unique_;

  mutable absl::Mutex mutex_;
  std::map<int, Member> members_ ABSL_GUARDED_BY(mutex_);
  int connected_ ABSL_GUARDED_BY(mutex_) = 0;
  // Until it is sealed, a job takes ranks.
  bool sealed_ ABSL_GUARDED_BY(mutex_) = false;
  int joins_ ABSL_GUARDED_BY(mutex_) = 0;
  int expected_joins_ ABSL_GUARDED_BY(mutex_);
  // How much longer it stays unsealed with no rank connected.
  absl::Duration patience_ ABSL_GUARDED_BY(mutex_);
  // Once set, no call can succeed.
  absl::Status broken_ ABSL_GUARDED_BY(mutex_);
  std::optional<int> first_to_leave_ ABSL_GUARDED_BY(mutex_);
  // Those that some rank has yet to reach or to hear the verdict of.
  std::map<uint64_t, std::shared_ptr<Call>> calls_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::shared_ptr<Call>> ready_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_JOB_H_
