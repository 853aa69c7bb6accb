#include "store/catalogue/rollback.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/catalogue/holds.h"
#include "store/catalogue/line.h"
#include "store/catalogue/own_files.h"
#include "store/names.h"

namespace tiepoint {
namespace {

// Null, unless it is one of those that nobody can resume from. A save of weights alone is not.
const char* WhyStateIsGone(const v1::Manifest& manifest) {
  if (manifest.has_stripped()) return "has been stripped";
  return manifest.averaged().empty() ? nullptr : "is an average";
}

absl::StatusOr<Listed> GetWhole(const Catalogue& run, const v1::Reference& target) {
  TP_ASSIGN_OR_RETURN(Listed found, run.GetReadable(target));
  const std::string refusal = absl::StrCat("cannot roll back to ", Quote(found.summary.path()));
  if (const char* cause = WhyStateIsGone(found.manifest())) {
    return absl::FailedPreconditionError(absl::StrCat(
        refusal, ": it ", cause,
        ", and so has no training state; choose another, or load its weights in a new run"));
  }
  TP_RETURN_IF_ERROR(
      InContext(refusal + "; choose a whole checkpoint", CheckFileSizes(run.storage(), found)));
  if (!found.summary.copied()) return found;
  // A rollback names a commit, and of one commit's copies the last is the one that counts.
  TP_ASSIGN_OR_RETURN(const Catalogue::Scanned scanned, run.Scan());
  const Listed* last = &found;
  for (const auto& one : scanned.checkpoints) {
    if (IsSameCommit(one->manifest(), found.manifest())) last = one.get();
  }
  if (std::ranges::equal(last->manifest().files(), found.manifest().files(), {},
                         &v1::StoredFile::checksum, &v1::StoredFile::checksum) &&
      CheckFileSizes(run.storage(), *last).ok()) {
    return *last;
  }
  return absl::FailedPreconditionError(
      absl::StrCat(refusal, ": ", Quote(last->summary.name()),
                   " is the same commit, but amended, stripped or damaged; remove that first with "
                   "`tiepoint rm`"));
}

absl::StatusOr<v1::Checkpoint> Record(const Catalogue& run, const Listed& target, int64_t term) {
  const auto hold = Hold(run, target);
  const v1::Reference same = ReferenceTo(target.summary.name(), target.manifest().id());
  // It may have been pruned or stripped before the hold was there.
  TP_ASSIGN_OR_RETURN(const Listed held, run.GetReadable(same));
  if (held.manifest().has_stripped() != target.manifest().has_stripped())
    return absl::AbortedError(absl::StrCat(Quote(held.summary.path()), " has just been stripped"));
  TP_RETURN_IF_ERROR(run.storage().MakeDirectories(run.Path(kClaimFolder)));
  TP_ASSIGN_OR_RETURN(const Catalogue::Scanned scanned, run.Scan());
  TP_ASSIGN_OR_RETURN(const std::string run_id, scanned.lineage.TakeRunId());
  TP_ASSIGN_OR_RETURN(const int64_t sequence, scanned.lineage.ClaimSequence(scanned.checkpoints));
  // A run that has just got its id may include more than it did.
  TP_ASSIGN_OR_RETURN(const Lineage lineage, Lineage::Read(run.storage(), run.Path("")));
  v1::Rollback rollback;
  rollback.set_sequence(sequence);
  rollback.set_term(term);
  rollback.set_line(FingerprintOf(run_id));
  rollback.set_target_line(lineage.Includes(target) ? rollback.line() : LineOf(target));
  rollback.set_target_sequence(target.manifest().sequence());
  TP_RETURN_IF_ERROR(lineage.Record(rollback));
  run.Log(absl::StrCat("rolled back to ", Quote(target.summary.name())));
  v1::Checkpoint latest = target.summary;
  latest.clear_abandoned();
  latest.clear_diverged();
  return latest;
}

}  // namespace

absl::StatusOr<v1::Checkpoint> RollBack(const Catalogue& run, const v1::Reference& target) {
  std::unique_ptr<TrainerLease> lease;
  return RollBack(run, target, {.who = "a rollback"}, lease);
}

absl::StatusOr<v1::Checkpoint> RollBack(const Catalogue& run, const v1::Reference& target,
                                        const TrainerLease::Claim& claim,
                                        std::unique_ptr<TrainerLease>& lease) {
  TP_ASSIGN_OR_RETURN(const Listed found, GetWhole(run, target));
  auto taken = lease == nullptr ? TrainerLease::Take(run, claim) : lease->Succeed(claim);
  TP_RETURN_IF_ERROR(InContext("cannot roll back", taken.status()));
  lease = *std::move(taken);
  return Record(run, found, lease->term());
}

absl::Status RollBackOnce(const Catalogue& run, const v1::Reference& target, int64_t term) {
  TP_ASSIGN_OR_RETURN(const Catalogue::Scanned scanned, run.Scan());
  if (std::ranges::any_of(scanned.checkpoints,
                          [&](const auto& one) {
                            return !one->summary.copied() && one->manifest().term() >= term;
                          }) ||
      std::ranges::any_of(scanned.lineage.rollbacks(),
                          [&](const auto& one) { return one.term() >= term; })) {
    return absl::OkStatus();
  }
  TP_ASSIGN_OR_RETURN(const std::optional<Listed> found, run.Find(target));
  if (!found || !found->summary.has_manifest()) return absl::OkStatus();
  // A launcher that picks the highest number has not chosen to accept a NaN.
  if (!found->summary.diverged().empty()) {
    run.Warn("rollback", absl::StrCat("this job has resumed from ", Quote(found->summary.path()),
                                      ", where training had diverged; resume from the latest, or "
                                      "accept its values with `tiepoint rollback`"));
    return absl::OkStatus();
  }
  // If it has been stripped since, it has another id, and the job did get its state.
  const v1::Manifest& manifest = found->manifest();
  const bool is_stripped_since = manifest.has_stripped() && manifest.id() != target.id();
  if (WhyStateIsGone(manifest) != nullptr && !is_stripped_since) {
    run.Warn("rollback", absl::StrCat("did not roll back to ", Quote(found->summary.path()),
                                      ", which has no training state to resume from"));
    return absl::OkStatus();
  }
  const Listed* latest = Latest(scanned.checkpoints, HasTrainingState(found->manifest()));
  if (latest != nullptr && IsSameCommit(latest->manifest(), found->manifest()))
    return absl::OkStatus();
  // This is its rescue, and the trainer that took over has gone on from what it would abandon.
  TP_ASSIGN_OR_RETURN(const bool was_ousted, TrainerLease::WasOusted(run, term));
  if (was_ousted) return absl::AbortedError("a later trainer has gone on from another checkpoint");
  TP_RETURN_IF_ERROR(Record(run, *found, term).status());
  run.Warn("rollback", absl::StrCat("rolled back to ", Quote(found->summary.path()),
                                    ", which this job resumed from. The checkpoints after it are "
                                    "abandoned; `tiepoint rollback` to one of them undoes that"));
  return absl::OkStatus();
}

absl::Status CopyRollback(const Catalogue& run, const v1::Rollback& rollback) {
  TP_RETURN_IF_ERROR(run.CheckIsRun());
  TP_ASSIGN_OR_RETURN(const Lineage lineage, Lineage::Read(run.storage(), run.Path("")));
  if (!lineage.IsOwnLine(rollback.line())) return lineage.Record(rollback);
  return absl::FailedPreconditionError(absl::StrCat(
      "cannot copy a rollback to ", Quote(run.storage().Locate(run.Path(""))),
      ", which is the same run as its source; roll back there too, or mirror to a new run"));
}

}  // namespace tiepoint
