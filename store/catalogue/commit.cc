#include "store/catalogue/commit.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "google/protobuf/util/time_util.h"
#include "tiepoint/shard/errors.h"
#include "store/catalogue/commit_protocol.h"
#include "store/catalogue/own_files.h"
#include "store/catalogue/retention.h"
#include "store/format/manifest.h"
#include "store/names.h"

namespace tiepoint {
namespace {

const CommitProtocol& ProtocolOf(const Catalogue& run) { return run.storage().commit_protocol(); }

absl::Status Unlist(const Catalogue& run, const Listed& checkpoint, Removal removal) {
  const std::string fingerprint = FingerprintOf(checkpoint.summary.manifest().id());
  TP_RETURN_IF_ERROR(CheckMayGo(run, checkpoint, fingerprint, removal));
  return ProtocolOf(run).Unlist(run, checkpoint, removal);
}

// What is in use goes after a later save, and another process may be pruning too.
absl::Status PruneOne(const Catalogue& run, const Listed& checkpoint) {
  const absl::Status status = Unlist(run, checkpoint, Removal::kPrune);
  if (status.ok()) run.Log(absl::StrCat("pruned ", Quote(checkpoint.summary.name())));
  const bool is_spared = KindOf(status) == ErrorKind::kNone &&
                         (absl::IsAborted(status) || absl::IsFailedPrecondition(status));
  return is_spared || absl::IsNotFound(status) ? absl::OkStatus() : status;
}

absl::Status PruneAmong(const Catalogue& run, const Listing& line, const v1::Retention& retention) {
  TP_ASSIGN_OR_RETURN(const std::vector<const Listed*> expired, FindExpired(line, retention));
  absl::Status status;
  for (const Listed* checkpoint : expired) status.Update(PruneOne(run, *checkpoint));
  return status;
}

}  // namespace

Attempt::Attempt(Catalogue run, std::string name)
    : run_(std::move(run)), storage_(run_.storage()), name_(std::move(name)), id_(RandomId()) {}

absl::StatusOr<std::unique_ptr<Attempt>> Attempt::Begin(const Catalogue& run, std::string name,
                                                        bool overwrite, const FilePlan& plan) {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", name));
  TP_RETURN_IF_ERROR(run.CheckIsRun());
  return ProtocolOf(run).Begin(run, std::move(name), overwrite, plan);
}

absl::StatusOr<std::string> Attempt::Stamp(v1::Manifest& manifest) const {
  manifest.set_id(id_);
  if (manifest.sequence() > 0) return EncodeManifest(manifest);
  TP_ASSIGN_OR_RETURN(const Catalogue::Scanned scanned, run_.Scan());
  // Above other runs' checkpoints too, since release 1 goes by the number alone.
  int64_t highest = 0;
  for (const auto& checkpoint : scanned.checkpoints)
    highest = std::max(highest, checkpoint->summary.manifest().sequence());
  TP_ASSIGN_OR_RETURN(*manifest.mutable_run_id(), scanned.lineage.TakeRunId());
  TP_ASSIGN_OR_RETURN(const int64_t sequence, scanned.lineage.ClaimSequence(highest));
  manifest.set_sequence(sequence);
  manifest.set_name(name_);
  *manifest.mutable_time() = google::protobuf::util::TimeUtil::GetCurrentTime();
  return EncodeManifest(manifest);
}

v1::Checkpoint Attempt::Summarise(v1::Manifest manifest) const {
  v1::Checkpoint summary;
  summary.set_name(name_);
  summary.set_path(storage_.Locate(run_.Path(name_)));
  summary.set_copied(manifest.has_copy());
  *summary.mutable_manifest() = std::move(manifest);
  return summary;
}

absl::Status Attempt::NameTaken(std::string_view advice) const {
  const std::string path = Quote(storage_.Locate(run_.Path(name_)));
  if (const std::optional<Listed> old = run_.Find(name_).value_or(std::nullopt)) {
    absl::Status damage = FromProto(old->summary.damage());
    damage.Update(CheckFileSizes(storage_, *old));
    if (absl::IsDataLoss(damage)) {
      return absl::AlreadyExistsError(
          absl::StrCat(path, " exists and is damaged: ", damage.message(),
                       "; clear the way with `tiepoint rm ", path, "`"));
    }
  }
  return absl::AlreadyExistsError(absl::StrCat(path, " exists; ", advice));
}

absl::StatusOr<std::optional<v1::Checkpoint>> Recall(const Catalogue& run, std::string_view name,
                                                     std::string_view attempt) {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", name));
  TP_RETURN_IF_ERROR(CheckName("attempt", attempt));
  TP_RETURN_IF_ERROR(ProtocolOf(run).Fence(run, name, attempt));
  TP_ASSIGN_OR_RETURN(std::optional<Listed> found, run.Find(name));
  if (!found) return std::nullopt;
  TP_RETURN_IF_ERROR(FromProto(found->summary.damage()));
  if (found->summary.manifest().id() != attempt) return std::nullopt;
  return std::move(found->summary);
}

absl::Status WritePin(const Catalogue& run, const Listed& checkpoint, bool pinned) {
  Storage& storage = run.storage();
  if (!pinned && !checkpoint.summary.pinned()) return absl::OkStatus();
  const std::string pin = run.Path(kPinFolder, checkpoint.summary.name());
  TP_RETURN_IF_ERROR(storage.MakeDirectories(run.Path(kPinFolder)));
  const absl::Status changed = pinned ? storage.Mark(pin) : storage.Remove(pin);
  if (!absl::IsAlreadyExists(changed)) TP_RETURN_IF_ERROR(changed);
  return storage.SyncDirectory(run.Path(kPinFolder));
}

absl::Status SetPinned(const Catalogue& run, std::string_view name, bool pinned) {
  TP_ASSIGN_OR_RETURN(const Listed checkpoint, run.Get(name));
  return ProtocolOf(run).SetPinned(run, checkpoint, pinned);
}

absl::Status CheckMayGo(const Catalogue& run, const Listed& found, std::string_view wanted,
                        Removal removal) {
  const std::string& id = found.summary.manifest().id();
  const std::string label = absl::StrCat("checkpoint ", Quote(found.summary.name()));
  if (found.summary.pinned()) return PinnedError(found.summary.name());
  if (FingerprintOf(id) != wanted) return absl::AbortedError(label + " has just been replaced");
  if (removal == Removal::kDelete) return absl::OkStatus();
  if ((found.summary.copied() && !found.IsMirrored()) || found.summary.has_damage())
    return absl::AbortedError(label + " is a copy, or cannot be read");
  TP_ASSIGN_OR_RETURN(const bool held, run.IsHeld(found.summary.manifest()));
  return held ? absl::AbortedError(label + " is being loaded") : absl::OkStatus();
}

absl::Status Delete(const Catalogue& run, std::string_view name) {
  TP_ASSIGN_OR_RETURN(const Listed checkpoint, run.Get(name));
  const absl::Status unlisted = Unlist(run, checkpoint, Removal::kDelete);
  // It only seems to have been replaced if the first look failed and the second did not.
  const absl::Status damage = FromProto(checkpoint.summary.damage());
  if (absl::IsAborted(unlisted) && KindOf(damage) == ErrorKind::kStorage) return damage;
  TP_RETURN_IF_ERROR(unlisted);
  return EmptyTrash(run);
}

absl::Status Prune(const Catalogue& run, const v1::Retention& retention,
                   std::string_view just_committed) {
  if (!HasRule(retention)) return absl::OkStatus();
  TP_ASSIGN_OR_RETURN(const Listing settled, run.ListSettled(just_committed));
  return PruneAmong(run, settled, retention);
}

absl::Status PruneRescues(const Catalogue& run) {
  TP_ASSIGN_OR_RETURN(const Listing settled, run.ListSettled());
  return PruneAmong(run, settled, v1::Retention());
}

absl::Status PruneMirrored(const Catalogue& run, const v1::Retention& retention,
                           std::string_view just_copied) {
  if (!HasRule(retention)) return absl::OkStatus();
  TP_ASSIGN_OR_RETURN(const std::optional<Listed> copy, run.Find(just_copied));
  if (!copy) return absl::OkStatus();
  const std::string& source = copy->summary.manifest().run_id();
  TP_ASSIGN_OR_RETURN(Catalogue::Scanned scanned, run.Scan());
  std::erase_if(scanned.checkpoints, [&](const auto& one) {
    return !one->IsMirrored() || one->summary.manifest().run_id() != source;
  });
  return PruneAmong(run, scanned.checkpoints, retention);
}

absl::Status PruneNamed(const Catalogue& run, std::string_view name) {
  TP_ASSIGN_OR_RETURN(const std::optional<Listed> checkpoint, run.Find(name));
  if (!checkpoint || checkpoint->summary.copied()) return absl::OkStatus();
  TP_RETURN_IF_ERROR(PruneOne(run, *checkpoint));
  return EmptyTrash(run);
}

absl::Status CheckFit(const Catalogue& run) { return ProtocolOf(run).CheckFit(run); }

absl::Status ClearDeadAttempts(const Catalogue& run) { return ProtocolOf(run).ClearDead(run); }

absl::Status EmptyTrash(const Catalogue& run) { return ProtocolOf(run).EmptyTrash(run); }

}  // namespace tiepoint
