#ifndef TIEPOINT_SERVER_COORDINATOR_JOB_H_
#define TIEPOINT_SERVER_COORDINATOR_JOB_H_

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
#include "server/coordinator/collective.h"
#include "server/coordinator/collective_runner.h"
#include "server/coordinator/job_warnings.h"
#include "server/coordinator/members.h"
#include "server/options.h"
#include "server/preemption/reduction.h"
#include "tiepoint/v1/admin.pb.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// One launch of all ranks on one run. It matches up the ranks' calls, and has one thread that
// carries them out in order. Threads may share it.
class Job {
 public:
  Job(const ServerOptions& options, const v1::Join& first, std::unique_ptr<CollectiveRunner> runner,
      std::shared_ptr<JobWarnings> warnings);
  // The job must have ended.
  ~Job();

  // Nothing if the rank belongs to another launch with the same id. A rank given twice or another
  // world size is an error for that rank, and from then on for all. Otherwise it is sent Joined.
  std::optional<absl::Status> Admit(const v1::Join& join,
                                    const std::shared_ptr<SessionOutbox>& outbox);

  // Takes the later messages of an admitted rank's stream. A failure should end it.
  absl::Status Receive(int rank, const SessionOutbox* stream, v1::AttendRequest request);
  // The stream has ended. Unless the rank said Leave or comes back soon, it has died.
  void Disconnect(int rank, const SessionOutbox* stream);

  // A rank's Reduce stream. False if the rank is not of this job.
  bool Attach(const v1::ReduceRequest::Hello& hello,
              const std::shared_ptr<Reduction::RankOutbox>& outbox);
  void Contribute(const v1::ReduceRequest::Hello& hello, const v1::Contribution& contribution);
  void Detach(const v1::ReduceRequest::Hello& hello, const Reduction::RankOutbox* outbox);

  void Tick(absl::Duration elapsed);

  // From now on, calls that have not begun get no answer.
  void Drain();
  // Drops every call that is not being committed.
  void Stop(const absl::Status& cause);
  // After Stop: waits for a commit that has begun, and ends the ranks' streams.
  void AwaitEnd();

  // No rank is connected or expected.
  bool deserted() const;
  // The job is deserted, and its thread has no more to do.
  bool ended() const;
  std::vector<v1::SaveProgress> Saves() const;

 private:
  void Resume(const v1::Resume& resume, int rank) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Arrive(int rank, v1::AttendRequest request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  const std::shared_ptr<Collective>& CallAt(uint64_t number) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // The rank is done with all calls before `number`, so those that are still open cannot succeed.
  void Pass(int rank, uint64_t number) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status GaveUp() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FailAll(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Ends the open reductions if a rank has died or left.
  void CheckReductions() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Waits for a call that is complete, and meanwhile tells the runner whether all ranks are
  // connected. Null once there will be none.
  std::shared_ptr<Collective> NextReady(CollectiveRunner& runner, bool& all_connected);
  void RunCalls(std::unique_ptr<CollectiveRunner> runner);

  const ServerOptions& options_;
  const std::string run_;
  const int world_size_;
  const std::shared_ptr<JobWarnings> warnings_;
  const std::shared_ptr<TrainerPulse> pulse_;

  mutable absl::Mutex mutex_;
  Members members_ ABSL_GUARDED_BY(mutex_);
  // The calls that some rank has yet to reach or to hear the verdict of.
  std::map<uint64_t, std::shared_ptr<Collective>> calls_ ABSL_GUARDED_BY(mutex_);
  uint64_t passed_ ABSL_GUARDED_BY(mutex_) = 0;
  int first_to_pass_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<int> first_to_leave_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::shared_ptr<Collective>> ready_ ABSL_GUARDED_BY(mutex_);
  std::map<v1::ReduceRequest::Topic, Reduction> reductions_ ABSL_GUARDED_BY(mutex_);
  v1::EarlierRescue earlier_rescue_ ABSL_GUARDED_BY(mutex_) = v1::EARLIER_RESCUE_UNSPECIFIED;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status stopped_ ABSL_GUARDED_BY(mutex_);
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_JOB_H_
