#include "store/admin/run_admin.h"

#include <optional>
#include <string_view>
#include <utility>

#include "base/status_macros.h"
#include "store/admin/save_status.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/holds.h"
#include "store/catalogue/line.h"
#include "store/catalogue/pruning.h"
#include "store/catalogue/retention.h"
#include "store/catalogue/strip.h"
#include "store/catalogue/trainer_lease.h"
#include "store/format/manifest.h"

namespace tiepoint {
namespace {

void Count(const Listed& checkpoint, v1::RunSummary& summary) {
  const v1::Manifest& manifest = checkpoint.manifest();
  summary.set_checkpoints(summary.checkpoints() + 1);
  if (checkpoint.summary.has_damage()) summary.set_damaged(summary.damaged() + 1);
  if (checkpoint.summary.on_line()) {
    v1::RunSummary::Commit last;
    last.set_name(checkpoint.summary.name());
    if (manifest.has_step()) last.set_step(manifest.step());
    *last.mutable_time() = manifest.time();
    *summary.mutable_last() = std::move(last);
  }
  if (checkpoint.linked) return;
  summary.set_size(summary.size() + TotalSize(manifest));
  summary.set_state_size(summary.state_size() + TrainingStateSize(manifest));
}

}  // namespace

absl::StatusOr<v1::RunSummary> RunAdmin::Summarise() const {
  v1::RunSummary summary;
  TP_ASSIGN_OR_RETURN(const Catalogue::Checked listed, run_.List());
  for (const Listed& checkpoint : listed.checkpoints) Count(checkpoint, summary);
  TP_ASSIGN_OR_RETURN(const auto holder, TrainerLease::HolderOf(run_));
  if (holder) {
    summary.mutable_trainer()->set_who(holder->who);
    summary.mutable_trainer()->set_idle_ms(absl::ToInt64Milliseconds(holder->idle));
  }
  TP_ASSIGN_OR_RETURN(const auto saves, ReadSaveStatus(run_));
  summary.mutable_saves()->Assign(saves.begin(), saves.end());
  return summary;
}

absl::StatusOr<StoredCheckpoint> RunAdmin::Open(const Listed& checkpoint) const {
  return StoredCheckpoint::Open(OpenerFor(run_.shared_storage(), checkpoint.folder),
                                checkpoint.summary.path(), checkpoint.manifest().id());
}

absl::Status RunAdmin::Verify(const v1::Reference& wanted, const ProgressFn& progress) const {
  TP_ASSIGN_OR_RETURN(const Listed found, run_.GetReadable(wanted));
  const auto hold = Hold(run_, found);
  TP_ASSIGN_OR_RETURN(const StoredCheckpoint checkpoint, Open(found));
  return tiepoint::Verify(checkpoint, progress);
}

absl::StatusOr<v1::Checkpoint> RunAdmin::Strip(const v1::Reference& wanted,
                                               const ProgressFn& progress) const {
  TP_ASSIGN_OR_RETURN(v1::Checkpoint stripped, tiepoint::Strip(run_, wanted, progress));
  TP_RETURN_IF_ERROR(EmptyTrash(run_));
  return stripped;
}

absl::Status RunAdmin::Prune(const v1::Retention& retention) const {
  TP_RETURN_IF_ERROR(CheckRetention(retention));
  return ThenEmptyTrash(tiepoint::Prune(run_, retention));
}

absl::Status RunAdmin::PruneNamed(std::string_view name) const {
  return ThenEmptyTrash(tiepoint::PruneNamed(run_, name));
}

absl::Status RunAdmin::ThenEmptyTrash(absl::Status status) const {
  status.Update(EmptyTrash(run_));
  return status;
}

}  // namespace tiepoint
