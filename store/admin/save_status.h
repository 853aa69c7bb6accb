#ifndef TIEPOINT_STORE_ADMIN_SAVE_STATUS_H_
#define TIEPOINT_STORE_ADMIN_SAVE_STATUS_H_

#include <functional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "store/catalogue/catalogue.h"
#include "tiepoint/v1/admin.pb.h"

namespace tiepoint {

// Shows in a run the saves of a job that has no daemon to ask, once they have taken a second. In
// kStatusFolder, ID is a lease, and ID.NUMBER a v1::ListSavesResponse. No failure reaches the job.
class SaveStatusWriter {
 public:
  using Saves = std::vector<v1::SaveProgress>;

  // A thread of its own calls `look`.
  SaveStatusWriter(Catalogue run, std::function<Saves()> look);
  ~SaveStatusWriter();

  static void ClearDead(const Catalogue& run);

 private:
  void Work(const Catalogue& run, const std::function<Saves()>& look);

  absl::Notification stopping_;
  std::thread thread_;
};

// What live jobs show there.
absl::StatusOr<std::vector<v1::SaveProgress>> ReadSaveStatus(const Catalogue& run);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_ADMIN_SAVE_STATUS_H_
