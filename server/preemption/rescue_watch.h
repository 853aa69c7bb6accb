#ifndef TIEPOINT_SERVER_PREEMPTION_RESCUE_WATCH_H_
#define TIEPOINT_SERVER_PREEMPTION_RESCUE_WATCH_H_

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/rescue_record.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// Shows in the run that a job with keepers, or its stand-ins, are alive, and waits for the rescues
// of earlier jobs. Use it from one thread.
class RescueWatch {
 public:
  RescueWatch(Catalogue run, const v1::Join& first, bool may_save);

  // `job` is as in Joined.
  void NoteAllConnected(const std::string& job, bool all_connected);
  // Waits up to `timeout`, and then fences what is left unless `is_wanted` has returned false. It
  // costs nothing once no other job's record is left.
  void SettleEarlier(absl::Duration timeout, absl::FunctionRef<bool()> is_wanted);
  // Of this job, or of the one that it stands in for.
  RescueRecord Record() const;

 private:
  const Catalogue run_;
  const bool may_save_;
  const bool has_keepers_;
  const std::string stands_in_for_;
  std::string job_;
  std::unique_ptr<Lease> lease_;
  bool has_looked_ = false;
  bool all_settled_ = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_PREEMPTION_RESCUE_WATCH_H_
