#ifndef TIEPOINT_SERVER_SAVES_AVERAGE_SAVE_H_
#define TIEPOINT_SERVER_SAVES_AVERAGE_SAVE_H_

#include <utility>

#include "server/saves/save_policy.h"

namespace tiepoint {

// A save of one rank whose tensors are the mean of other checkpoints'. It is committed as the only
// checkpoint of a run of its own, so it is not on this run's line, and it prunes nothing.
class AverageSave final : public SavePolicy {
 public:
  explicit AverageSave(v1::Save save) : save_(std::move(save)) {}

  absl::StatusOr<FilePlan> PlanFiles(const MergePlan& merge) const override {
    return FilePlan::Of(merge, save_.max_file_size());
  }
  absl::StatusOr<CommitRequest> Admit() override { return RequestOf(save_); }
  absl::StatusOr<Contents> ContentsOf(WrittenSave save) const override;
  absl::Status Prune(const v1::Checkpoint& /*committed*/) const override {
    return absl::OkStatus();
  }

 private:
  const v1::Save save_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_SAVES_AVERAGE_SAVE_H_
