#ifndef TIEPOINT_SERVER_SAVES_RESCUE_STAGES_H_
#define TIEPOINT_SERVER_SAVES_RESCUE_STAGES_H_

#include <vector>

#include "absl/status/status.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/rescue_record.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// Carries out a call of stand-ins other than their save, and adds to `verdict`. There is a request
// from each rank, and `save` is theirs joined.
absl::Status TakeRescueStage(const Catalogue& run, const RescueRecord& record,
                             const std::vector<const v1::Rescue*>& requests, const v1::Save& save,
                             v1::Verdict& verdict);

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_SAVES_RESCUE_STAGES_H_
