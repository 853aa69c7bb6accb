#ifndef TIEPOINT_CLIENT_SESSION_STALL_TIMER_H_
#define TIEPOINT_CLIENT_SESSION_STALL_TIMER_H_

#include <chrono>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/retry_scope.h"
#include "base/warnings.h"
#include "tiepoint/client/options.h"

namespace tiepoint {

// How long a wait may sleep before it looks at its StallTimer again.
inline constexpr absl::Duration kPollInterval = absl::Milliseconds(50);

// kInvalidArgument unless it is positive.
absl::Status CheckTimeout(absl::Duration timeout);

// For the storage requests of one call. `wait` must outlive the result.
RetryLimit RetryLimitOf(const WaitOptions& wait, absl::Duration default_timeout,
                        EventSink log = nullptr);

// The clock of one wait: the time since the last progress, and the caller's interrupt. Time in
// which this process did not run hardly counts, so a thawed rank first reads what has come.
class StallTimer {
 public:
  // `wait` must outlive it.
  StallTimer(const WaitOptions& wait, absl::Duration default_timeout)
      : wait_(wait), timeout_(wait.timeout.value_or(default_timeout)) {}

  absl::Duration timeout() const { return timeout_; }
  const WaitOptions& wait() const { return wait_; }

  void NoteProgress() { idle_ = absl::ZeroDuration(); }
  // Counts the time of a wait during which the caller could not call Idle.
  void AddIdle(absl::Duration idle) { idle_ += idle; }
  // Call it at least every kPollInterval or so.
  absl::Duration Idle();
  // kCancelled once the caller has asked for it. Cheap enough for a tight loop.
  absl::Status CheckInterrupt();

 private:
  using Clock = std::chrono::steady_clock;

  const WaitOptions& wait_;
  const absl::Duration timeout_;
  absl::Duration idle_;
  Clock::time_point last_look_ = Clock::now();
  Clock::time_point last_poll_ = Clock::now();
  bool interrupted_ = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_SESSION_STALL_TIMER_H_
