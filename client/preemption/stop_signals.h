#ifndef TIEPOINT_CLIENT_PREEMPTION_STOP_SIGNALS_H_
#define TIEPOINT_CLIENT_PREEMPTION_STOP_SIGNALS_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"

namespace tiepoint {

// Handles some signals for as long as it exists, by noting that they came. A process may have
// several, and a forked child treats the signals as it would have without them.
class StopSignals {
 public:
  static absl::StatusOr<std::unique_ptr<StopSignals>> Install(const std::vector<int>& numbers);
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  // Restores the earlier handlers, unless somebody has installed others since.
  ~StopSignals();

  bool received() const;

 private:
  struct Handled {
    int number;
    uint64_t count_at_start;
  };

  StopSignals() = default;

  std::vector<Handled> handled_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_PREEMPTION_STOP_SIGNALS_H_
