#ifndef TIEPOINT_SERVER_SAVES_COPY_SAVE_H_
#define TIEPOINT_SERVER_SAVES_COPY_SAVE_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/saves/save_policy.h"
#include "store/catalogue/pruning.h"

namespace tiepoint {

// A save of one rank whose attached files are all the files of another checkpoint. It commits that
// checkpoint's manifest. Only a mirror's copy prunes afterwards.
class CopySave final : public SavePolicy {
 public:
  CopySave(Catalogue run, v1::Save save) : run_(std::move(run)), save_(std::move(save)) {}

  absl::StatusOr<FilePlan> PlanFiles(const MergePlan& merge) const override {
    return FilePlan::OfCopy(merge);
  }
  absl::StatusOr<CommitRequest> Admit() override { return RequestOf(save_); }
  absl::StatusOr<Contents> ContentsOf(WrittenSave save) const override {
    return Contents::OfCopy(save_.copy_of(), save.files, save.written);
  }
  absl::Status Prune(const v1::Checkpoint& /*committed*/) const override {
    const bool prunes = save_.copy_of().copy().mirrored() &&
                        (PrunesOrStrips(save_.retention()) || !save_.supersedes().empty());
    return prunes ? PruneMirrored(run_, save_.retention(), save_.copy_of().run_id())
                  : absl::OkStatus();
  }

 private:
  const Catalogue run_;
  const v1::Save save_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_SAVES_COPY_SAVE_H_
