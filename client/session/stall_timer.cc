#include "client/session/stall_timer.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"

namespace tiepoint {

absl::Status CheckTimeout(absl::Duration timeout) {
  if (timeout > absl::ZeroDuration()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the timeout is ", absl::FormatDuration(timeout), " and must be positive"));
}

RetryLimit RetryLimitOf(const WaitOptions& wait, absl::Duration default_timeout, EventSink log) {
  return {.timeout = wait.timeout.value_or(default_timeout),
          .given_up =
              [&wait, caller = std::this_thread::get_id()] {
                return wait.interrupted && std::this_thread::get_id() == caller &&
                       wait.interrupted();
              },
          .on_try =
              [log = std::move(log)](const absl::Status& outcome) {
                if (log && !outcome.ok()) log(absl::StrCat("retrying: ", outcome.message()));
              }};
}

absl::Duration StallTimer::Idle() {
  const Clock::time_point now = Clock::now();
  idle_ += std::min(absl::FromChrono(now - std::exchange(last_look_, now)), 5 * kPollInterval);
  return idle_;
}

absl::Status StallTimer::CheckInterrupt() {
  const Clock::time_point now = Clock::now();
  if (!interrupted_ && wait_.interrupted &&
      absl::FromChrono(now - last_poll_) > kPollInterval / 2) {
    last_poll_ = now;
    interrupted_ = wait_.interrupted();
  }
  return interrupted_ ? absl::CancelledError("interrupted") : absl::OkStatus();
}

}  // namespace tiepoint
