#ifndef TIEPOINT_SERVER_PREEMPTION_RESCUE_WATCH_H_
#define TIEPOINT_SERVER_PREEMPTION_RESCUE_WATCH_H_

#include <memory>
#include <string>

#include "store/catalogue/catalogue.h"
#include "store/catalogue/rescue_record.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// Shows in the run that a job with keepers, or its stand-ins, are alive. Use it from one thread.
class RescueWatch {
 public:
  RescueWatch(Catalogue run, const v1::Join& first, bool may_save);

  // `job` is as in Joined.
  void NoteAllConnected(const std::string& job, bool all_connected);
  // The record of this job, or of the job that it stands in for. A keeper that stands by names the
  // round.
  RescueRecord Record(int round = 0) const;

 private:
  const Catalogue run_;
  const bool may_save_;
  const v1::Join first_;
  std::string job_;
  std::unique_ptr<Lease> lease_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_PREEMPTION_RESCUE_WATCH_H_
