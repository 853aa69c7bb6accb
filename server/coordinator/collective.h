#ifndef TIEPOINT_SERVER_COORDINATOR_COLLECTIVE_H_
#define TIEPOINT_SERVER_COORDINATOR_COLLECTIVE_H_

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "rpc/outbox.h"
#include "server/coordinator/write_scheduler.h"
#include "server/options.h"
#include "tiepoint/v1/admin.pb.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

using SessionOutbox = Outbox<v1::AttendResponse>;

// What one rank brings to a call.
struct Arrival {
  std::shared_ptr<SessionOutbox> outbox;
  uint64_t tag = 0;  // the rank's own number for the call
  v1::Arrive request;
  std::string host;
  // Of a save, serialised.
  std::shared_ptr<const std::string> boxes;
  std::string values;
};

// What a rank is doing, as in "save 'step-1'". Empty for a failure, which fits any call.
std::string PurposeOf(const v1::Arrive& request);

// One collective call of a job: who has arrived, the deadline, and the one verdict that every rank
// gets, whenever it arrives. Threads may share it.
class Collective {
 public:
  using Phase = v1::SaveProgress::Phase;

  // Is told how a save has ended, if it has failed without a thread having taken it up.
  using OnUnstarted = std::function<void(SaveRecord)>;

  Collective(int world_size, uint64_t number, OnUnstarted on_unstarted)
      : world_size_(world_size), number_(number), on_unstarted_(std::move(on_unstarted)) {}

  // From the ranks.
  // A rank that arrives again, on a new stream, is told what it has missed. True for the arrival
  // that makes the call complete.
  bool Arrive(int rank, Arrival arrival);
  void Report(int rank, const v1::Report& report);
  void NoteProgress();
  // An upload counts as progress only if something is awaited of the rank. Otherwise the rank is
  // just repeating itself on a new connection.
  void NoteUpload(int rank);
  void TakeOutline(int rank, std::string outline);
  // Takes an earlier coordinator's verdict, unless this one is carrying the call out.
  void Adopt(const v1::Verdict& verdict);

  // Gives the verdict, unless there is one or the commit has begun.
  void Fail(const absl::Status& cause);
  // The same, for a rank that has left in good order. It does nothing if the rank had arrived.
  void FailWithout(int rank);

  // Enforces the deadline, and tells waiting ranks that it is being watched. True if it has passed.
  bool Tick(absl::Duration elapsed);

  // Fails it like Fail, and tells no rank, so that they try again with the next coordinator.
  void Drop(const absl::Status& cause);

  bool decided() const;
  // Whether a latecomer is making this call, or has skipped it and is making the next.
  bool Fits(const v1::Arrive& request) const;
  // Of a save that is under way.
  std::optional<v1::SaveProgress> Progress() const;

  // For the thread that carries the call out, once it is complete.

  // By rank. Empty if the call has failed meanwhile.
  std::vector<Arrival> TakeArrivals();
  // Fails if the call has. From PHASE_COMMITTING on, nothing but the deadline can decide it.
  absl::Status Enter(Phase phase);
  // Asks these ranks for their outlines, and returns those by rank.
  absl::StatusOr<std::map<int, std::string>> FetchOutlines(std::set<int> ranks);
  // Starts on another attempt. Has its scheduler cancelled if the call fails, and counts its writes
  // as progress. A survey has no scheduler.
  void Watch(std::string attempt, std::shared_ptr<WriteScheduler> scheduler, int64_t total_bytes);
  void Assign(int rank, v1::Assignment assignment);
  // Tells the ranks to stop waiting for the writers of the attempt.
  void VoidAttempt();
  absl::StatusOr<std::vector<std::vector<uint64_t>>> AwaitReports();
  // After AwaitReports: the NaNs and infinities that the ranks have found.
  v1::NanReport Nans() const;
  // Notes how a request to the store has ended. A success is progress, and a failure is given as
  // the cause if the call times out.
  void NoteStorageTry(const absl::Status& status);
  // From now on the verdict is a success, even if the deadline passes.
  void NoteCommitted(const v1::Checkpoint& checkpoint);
  absl::Duration timeout() const;
  // Returns the status of the verdict that stands. `host_messages` are by rank, or none.
  absl::Status Finish(v1::Verdict verdict, std::vector<std::string> host_messages = {});
  absl::Time start() const { return start_; }

 private:
  struct Waiter {
    std::shared_ptr<SessionOutbox> outbox;
    uint64_t tag = 0;
    // The last request for an outline or news of an attempt, to send again if the rank reconnects.
    std::optional<v1::AttendResponse> assignment;
  };

  void FailLocked(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Tell(int rank, const Waiter& waiter, const v1::Verdict& verdict) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Decide(v1::Verdict verdict) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<int> AwaitedRanks() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status TimeoutError() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int world_size_;
  const uint64_t number_;
  const OnUnstarted on_unstarted_;
  const absl::Time start_ = absl::Now();
  mutable absl::Mutex mutex_;
  std::map<int, Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
  std::map<int, Arrival> arrivals_ ABSL_GUARDED_BY(mutex_);
  std::map<int, std::vector<uint64_t>> reports_ ABSL_GUARDED_BY(mutex_);
  std::set<int> outlines_awaited_ ABSL_GUARDED_BY(mutex_);
  std::map<int, std::string> outlines_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> host_messages_ ABSL_GUARDED_BY(mutex_);
  // Each list of a NanReport, by part and name.
  std::array<std::set<std::pair<std::string, std::string>>, 3> nans_ ABSL_GUARDED_BY(mutex_);
  std::string purpose_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::string> save_name_ ABSL_GUARDED_BY(mutex_);
  Phase phase_ ABSL_GUARDED_BY(mutex_) = v1::SaveProgress::PHASE_DECLARING;
  bool started_ ABSL_GUARDED_BY(mutex_) = false;
  bool silenced_ ABSL_GUARDED_BY(mutex_) = false;
  std::string attempt_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<WriteScheduler> scheduler_ ABSL_GUARDED_BY(mutex_);
  int64_t bytes_done_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t bytes_total_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Duration timeout_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteDuration();
  absl::Duration stalled_ ABSL_GUARDED_BY(mutex_);
  absl::Duration silent_ ABSL_GUARDED_BY(mutex_);
  absl::Duration since_bytes_told_ ABSL_GUARDED_BY(mutex_);
  absl::Status storage_fault_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::Verdict> committed_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::Verdict> verdict_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_COLLECTIVE_H_
