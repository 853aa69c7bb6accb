#ifndef TIEPOINT_STORE_S3_BACKOFF_H_
#define TIEPOINT_STORE_S3_BACKOFF_H_

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace tiepoint {

// The pauses between the tries of one request. They grow, and are random so that writers who were
// turned away together do not come back together. Make it before the first try.
class Backoff {
 public:
  // Sleeps until the next try. False if there is to be none, because `timeout` has passed since the
  // first or this thread's RetryScope has given up.
  bool Wait(absl::Duration timeout);

  absl::Duration elapsed() const { return absl::Now() - start_; }

 private:
  const absl::Time start_ = absl::Now();
  absl::Duration longest_ = absl::Milliseconds(50);
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_S3_BACKOFF_H_
