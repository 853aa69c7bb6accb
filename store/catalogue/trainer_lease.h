#ifndef TIEPOINT_STORE_CATALOGUE_TRAINER_LEASE_H_
#define TIEPOINT_STORE_CATALOGUE_TRAINER_LEASE_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "store/catalogue/catalogue.h"

namespace tiepoint {

// The signs of life that a trainer's rank 0 sends to its coordinator. Threads may share it.
class TrainerPulse {
 public:
  // `idle` is the time since the job's last step.
  void Note(absl::Duration idle);
  // That time by now, if there has been a pulse since the last call.
  std::optional<absl::Duration> Take();

 private:
  absl::Mutex mutex_;
  std::optional<std::chrono::steady_clock::time_point> last_step_ ABSL_GUARDED_BY(mutex_);
};

// One trainer at a time holds a run's line. Each takes the next *term*. In kTrainerFolder:
//
//   N                  says who took the term N. Of two that try, one creates it
//   N.lease-ID         a lease, until the holder ends
//   N.beat-COUNT-IDLE  is replaced while it lives, with the milliseconds since its last step
//   N.try-A            announces the attempt A, for RecallAnnounced
//   N.ousted           says that the holder was taken over before it had ended
//
// So taking over is one step, the creation of N + 1, and from then on N commits nothing. Use it
// from one thread.
class TrainerLease {
 public:
  struct Claim {
    std::string who;
    // Null for a holder that is done within moments.
    std::shared_ptr<TrainerPulse> pulse;
    // A holder that has made no step for this long is taken over, and one that trains on for this
    // long has won. Without it, a holder that lives wins at once.
    std::optional<absl::Duration> timeout;
    // The waiting ends with kAborted once it returns false.
    std::function<bool()> is_wanted = [] { return true; };
  };

  // Takes over as soon as the holder has ended or been silent for 30 s. The error names the holder.
  static absl::StatusOr<std::unique_ptr<TrainerLease>> Take(const Catalogue& run,
                                                            const Claim& claim);
  // For the new coordinator of a job that has this term.
  static absl::StatusOr<std::unique_ptr<TrainerLease>> Resume(const Catalogue& run,
                                                              const Claim& claim, int64_t term);
  // Takes the next term in place of this one.
  absl::StatusOr<std::unique_ptr<TrainerLease>> Succeed(const Claim& claim) const;
  ~TrainerLease();

  struct Holder {
    std::string who;
    absl::Duration idle;  // since its last step, as of its last sign of life
  };
  // Nothing if no job holds the run. It changes nothing.
  static absl::StatusOr<std::optional<Holder>> HolderOf(const Catalogue& run);

  static absl::StatusOr<bool> WasOusted(const Catalogue& run, int64_t term);
  // For a holder that is known to have ended, and could not say so.
  static absl::Status Release(const Catalogue& run, int64_t term);

  int64_t term() const { return term_; }
  // kAborted, naming the successor, if there is one.
  absl::Status Check() const;
  // Call it just before each commit. Likewise kAborted.
  absl::Status Announce(std::string_view name, std::string_view attempt);

 private:
  TrainerLease(Catalogue run, int64_t term) : run_(std::move(run)), term_(term) {}

  // Null if somebody else has been quicker.
  static absl::StatusOr<std::unique_ptr<TrainerLease>> TakeAfter(const Catalogue& run,
                                                                 const Claim& claim, int64_t last);
  std::string Path(std::string_view ending = "") const;
  absl::Status FenceEarlier() const;
  void Beat(TrainerPulse& pulse);

  const Catalogue run_;
  const int64_t term_;
  std::unique_ptr<Lease> lease_;
  std::string announced_;
  absl::Notification released_;
  std::thread beater_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_TRAINER_LEASE_H_
