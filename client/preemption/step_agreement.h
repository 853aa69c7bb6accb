#ifndef TIEPOINT_CLIENT_PREEMPTION_STEP_AGREEMENT_H_
#define TIEPOINT_CLIENT_PREEMPTION_STEP_AGREEMENT_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/preemption/stop_signals.h"
#include "client/session/reduce_stream.h"
#include "client/session/session.h"
#include "tiepoint/client/options.h"

namespace tiepoint {

// Makes ShouldSave true on all ranks at the same call, at no cost to an ordinary step.
//
// On a notice, each rank's ReduceStream reports how many calls the rank has made, and the rank's
// next call is held until the highest count is known. ShouldSave is true at the call after that
// count. No training thread takes part, so this cannot deadlock with the job's own collectives.
//
// Threads may share it, but only one may call ShouldSave.
class StepAgreement {
 public:
  static absl::StatusOr<std::unique_ptr<StepAgreement>> Start(Session& session,
                                                              const JobOptions& options);

  absl::StatusOr<bool> ShouldSave(int64_t step, const WaitOptions& wait);
  bool should_stop() const { return should_stop_; }
  void RequestStop() { requested_ = true; }
  // On the thread that calls ShouldSave. A notice that has come already still counts.
  absl::Status StopOn(const std::vector<int>& numbers);

  // A save has begun, for whatever reason.
  void NoteSave();
  void NoteFailedSave();
  // This rank knows of a stop, and no save has followed.
  bool has_unserved_stop() const;
  // Ends the stream, tells a wrapper whether the job has stopped, and restores the handlers.
  void Close();

 private:
  using Clock = std::chrono::steady_clock;

  StepAgreement(Session& session, const JobOptions& options, std::unique_ptr<StopSignals> signals);

  void Connect();
  bool Noticed() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Advance(ReduceStream& stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TakeResult(ReduceStream& stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const JobPlace place_;
  const int64_t every_steps_;
  const absl::Duration every_time_;
  // The signal by which a wrapper gives this rank a notice, or 0.
  int notice_;
  // A save is due at once if the snapshot that the job has resumed from is lost.
  const std::shared_ptr<const TrainerState> trainer_;
  std::atomic<bool> requested_ = false;
  std::atomic<bool> should_stop_ = false;

  mutable absl::Mutex mutex_;
  std::unique_ptr<StopSignals> signals_ ABSL_GUARDED_BY(mutex_);
  uint64_t calls_ ABSL_GUARDED_BY(mutex_) = 0;
  // The last round in which this rank has reported, and whether its result is still to come.
  uint64_t round_ ABSL_GUARDED_BY(mutex_) = 0;
  bool holding_ ABSL_GUARDED_BY(mutex_) = false;
  // The calls that have been agreed on, each with whether to stop there.
  std::map<uint64_t, bool> chosen_ ABSL_GUARDED_BY(mutex_);
  bool has_made_up_for_loss_ ABSL_GUARDED_BY(mutex_) = false;
  bool stop_agreed_ ABSL_GUARDED_BY(mutex_) = false;
  bool saved_since_stop_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point last_save_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  Clock::time_point next_try_ ABSL_GUARDED_BY(mutex_);
  // Last, so that its thread ends first.
  std::unique_ptr<ReduceStream> stream_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_PREEMPTION_STEP_AGREEMENT_H_
