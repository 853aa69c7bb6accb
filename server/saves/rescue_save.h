#ifndef TIEPOINT_SERVER_SAVES_RESCUE_SAVE_H_
#define TIEPOINT_SERVER_SAVES_RESCUE_SAVE_H_

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/saves/state_save.h"
#include "store/catalogue/rescue_record.h"

namespace tiepoint {

// The fields of a manifest which tell that it is the rescue of this snapshot.
v1::Manifest MarksOfRescue(const v1::Save& save);

// The stand-ins' save of a snapshot. It never overwrites, and prunes only earlier rescues.
class RescueSave final : public StateSave {
 public:
  RescueSave(Catalogue run, v1::Save save, const v1::Retention& fallback, RescueRecord record)
      : StateSave(std::move(run), std::move(save), fallback), record_(std::move(record)) {}

  absl::StatusOr<CommitRequest> Admit() override;
  absl::StatusOr<Contents> ContentsOf(WrittenSave save) const override;
  absl::Status BeforeCommit(std::string_view name, std::string_view attempt) override;
  absl::Status Prune(const v1::Checkpoint& committed) const override;

 private:
  absl::Status CheckStands() const;

  const RescueRecord record_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_SAVES_RESCUE_SAVE_H_
