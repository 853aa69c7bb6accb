#include "server/saves/rescue_save.h"

#include "base/status_macros.h"
#include "snapshot/rescue_rule.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/pruning.h"

namespace tiepoint {

v1::Manifest MarksOfRescue(const v1::Save& save) {
  v1::Manifest marks;
  marks.set_term(save.term());
  marks.set_rescued(true);
  marks.set_snapshot_id(save.snapshot_id());
  return marks;
}

absl::Status RescueSave::CheckStands() const {
  TP_ASSIGN_OR_RETURN(const Catalogue::Scanned scanned, run_.Scan());
  const absl::Status stands = CheckSnapshotStands(scanned, save_.term());
  // Nothing is lost that the next job should hear of.
  if (!stands.ok()) record_.End(absl::OkStatus());
  return stands;
}

absl::StatusOr<CommitRequest> RescueSave::Admit() {
  TP_RETURN_IF_ERROR(record_.CheckOpen());
  TP_RETURN_IF_ERROR(CheckStands());
  const absl::Status rolled_back = RollBackIfAsked(save_.term());
  if (absl::IsAborted(rolled_back)) record_.End(absl::OkStatus());
  TP_RETURN_IF_ERROR(rolled_back);
  CommitRequest request{.umask = RequestOf(save_).umask};
  TP_ASSIGN_OR_RETURN(request.name, NameForRescue(run_, save_.name()));
  return request;
}

absl::StatusOr<Contents> RescueSave::ContentsOf(WrittenSave save) const {
  return Describe(std::move(save), MarksOfRescue(save_));
}

absl::Status RescueSave::BeforeCommit(std::string_view name, std::string_view attempt) {
  TP_RETURN_IF_ERROR(record_.Announce(name, attempt));
  return CheckStands();
}

absl::Status RescueSave::Prune(const v1::Checkpoint& /*committed*/) const {
  return tiepoint::Prune(run_, v1::Retention());
}

}  // namespace tiepoint
