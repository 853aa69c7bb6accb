#include "store/s3/backoff.h"

#include <algorithm>

#include "absl/random/random.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/retry_scope.h"

namespace tiepoint {
namespace {

constexpr absl::Duration kLongestPause = absl::Seconds(5);
constexpr absl::Duration kPoll = absl::Milliseconds(50);

}  // namespace

bool Backoff::Wait(absl::Duration timeout) {
  if (elapsed() >= timeout) return false;
  const absl::Duration pause = longest_ * absl::Uniform(absl::BitGen(), 0.25, 1.0);
  longest_ = std::min(2 * longest_, kLongestPause);
  const absl::Duration until = std::min(elapsed() + pause, timeout);
  while (!RetryScope::Current().given_up()) {
    const absl::Duration left = until - elapsed();
    if (left <= absl::ZeroDuration()) return true;
    absl::SleepFor(std::min(left, kPoll));
  }
  return false;
}

}  // namespace tiepoint
