#ifndef TIEPOINT_RPC_PACE_H_
#define TIEPOINT_RPC_PACE_H_

#include <algorithm>
#include <cstdint>

#include "absl/time/time.h"

namespace tiepoint {

// The interval of a sign of progress between a coordinator and each of its `peers`. It is `usual`
// unless that would make more than 100 messages a second, but it always leaves room for several
// within the call's `timeout`.
inline absl::Duration IntervalAmong(int64_t peers, absl::Duration usual,
                                    absl::Duration timeout = absl::InfiniteDuration()) {
  return std::min(std::max(usual, peers * absl::Milliseconds(10)), timeout / 4);
}

}  // namespace tiepoint

#endif  // TIEPOINT_RPC_PACE_H_
