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
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "google/protobuf/util/time_util.h"
#include "store/catalogue/commit_protocol.h"
#include "store/catalogue/holds.h"
#include "store/format/manifest.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

const CommitProtocol& ProtocolOf(const Catalogue& run) { return run.storage().commit_protocol(); }

}  // namespace

Attempt::Attempt(Catalogue run, CommitRequest request)
    : run_(std::move(run)),
      storage_(run_.storage()),
      request_(std::move(request)),
      id_(RandomId()) {}

absl::StatusOr<std::unique_ptr<Attempt>> Attempt::Begin(const Catalogue& run, CommitRequest request,
                                                        const FilePlan& plan) {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", request.name));
  for (const std::string& path : request.replaces.value_or(std::vector<std::string>())) {
    // Unlike a checkpoint's own files, these may be hidden.
    for (const std::string_view word : absl::StrSplit(path, '/')) {
      if (word.empty() || word == "." || word == ".." || absl::StrContains(word, '\0'))
        return absl::InvalidArgumentError(absl::StrCat(Quote(path), " is no path within a folder"));
    }
  }
  TP_RETURN_IF_ERROR(run.CheckIsRun());
  return ProtocolOf(run).Begin(run, std::move(request), plan);
}

absl::StatusOr<std::string> Attempt::Stamp(v1::Manifest& manifest,
                                           const Destination& destination) const {
  manifest.set_id(id_);
  manifest.set_takes_name(destination.takes_name);
  if (manifest.sequence() > 0) return EncodeManifest(manifest);
  TP_ASSIGN_OR_RETURN(const Catalogue::Scanned scanned, run_.Scan());
  TP_ASSIGN_OR_RETURN(*manifest.mutable_run_id(), scanned.lineage.TakeRunId());
  TP_ASSIGN_OR_RETURN(const int64_t sequence, scanned.lineage.ClaimSequence(scanned.checkpoints));
  manifest.set_sequence(sequence);
  manifest.set_name(request_.name);
  *manifest.mutable_time() = google::protobuf::util::TimeUtil::GetCurrentTime();
  return EncodeManifest(manifest);
}

v1::Checkpoint Attempt::Summarise(v1::Manifest manifest, const Destination& destination) const {
  v1::Checkpoint summary;
  summary.set_name(destination.takes_name.empty() ? destination.stored_name
                                                  : destination.takes_name);
  summary.set_stored_name(destination.stored_name);
  summary.set_path(storage_.Locate(run_.Path(destination.stored_name)));
  summary.set_copied(manifest.has_copy() || !manifest.averaged().empty());
  *summary.mutable_diverged() = manifest.divergence().tensors();
  *summary.mutable_manifest() = std::move(manifest);
  return summary;
}

absl::StatusOr<std::optional<v1::Checkpoint>> Recall(const Catalogue& run, std::string_view name,
                                                     std::string_view attempt) {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", name));
  TP_RETURN_IF_ERROR(CheckName("attempt", attempt));
  TP_RETURN_IF_ERROR(ProtocolOf(run).Fence(run, name, attempt));
  TP_ASSIGN_OR_RETURN(std::optional<Listed> found, run.Find(ReferenceTo(name, attempt)));
  if (!found) return std::nullopt;
  TP_RETURN_IF_ERROR(FromProto(found->summary.damage()));
  return std::move(found->summary);
}

absl::StatusOr<bool> RecallAnnounced(const Catalogue& run, std::string_view folder,
                                     std::string_view prefix) {
  constexpr int64_t kLongestName = 4096;
  TP_ASSIGN_OR_RETURN(const auto files, run.storage().List(run.Path(folder)));
  bool committed = false;
  for (const std::string& file : files) {
    if (!file.starts_with(prefix)) continue;
    const auto opened = run.storage().Open(run.Path(folder, file), Caching::kCached);
    const absl::StatusOr<std::string> name =
        opened.ok() ? ReadAll(**opened, kLongestName) : opened.status();
    // Its attempt has ended. Or it is not yet written, and the attempt will find itself fenced.
    if (absl::IsNotFound(name.status()) || (name.ok() && !CheckName("", *name).ok())) continue;
    TP_RETURN_IF_ERROR(name.status());
    TP_ASSIGN_OR_RETURN(const auto checkpoint, Recall(run, *name, file.substr(prefix.size())));
    committed |= checkpoint.has_value();
  }
  return committed;
}

absl::Status WritePin(const Catalogue& run, const Listed& checkpoint, bool pinned) {
  Storage& storage = run.storage();
  if (!pinned && !checkpoint.summary.pinned()) return absl::OkStatus();
  const std::string pin = run.Path(kPinFolder, checkpoint.summary.stored_name());
  TP_RETURN_IF_ERROR(storage.MakeDirectories(run.Path(kPinFolder)));
  const absl::Status changed = pinned ? storage.Mark(pin) : storage.Remove(pin);
  if (!absl::IsAlreadyExists(changed)) TP_RETURN_IF_ERROR(changed);
  return storage.SyncDirectory(run.Path(kPinFolder));
}

absl::Status SetPinned(const Catalogue& run, const v1::Reference& wanted, bool pinned) {
  TP_ASSIGN_OR_RETURN(const Listed checkpoint, run.Get(wanted));
  return ProtocolOf(run).SetPinned(run, checkpoint, pinned);
}

absl::Status CheckMayGo(const Catalogue& run, const Listed& found, std::string_view wanted,
                        Removal removal) {
  const std::string& id = found.summary.manifest().id();
  const std::string label = absl::StrCat("checkpoint ", Quote(found.summary.name()));
  if (found.summary.pinned()) return PinnedError(found.summary.name());
  if (FingerprintOf(id) != wanted) return absl::AbortedError(label + " has just been replaced");
  if (removal == Removal::kDelete) return absl::OkStatus();
  if (found.summary.origin() == v1::ORIGIN_FOREIGN || !found.summary.has_manifest())
    return absl::AbortedError(label + " is a copy, or cannot be read");
  TP_ASSIGN_OR_RETURN(const bool held, IsHeld(run, found.manifest()));
  if (held) return absl::AbortedError(label + " is being loaded");
  // The pruner may have looked at the run before a rollback. A rollback holds its target only until
  // it is recorded, so check for one here.
  TP_ASSIGN_OR_RETURN(const Lineage lineage, Lineage::Read(run.storage(), run.Path("")));
  const bool is_target = std::ranges::any_of(lineage.rollbacks(), [&](const v1::Rollback& one) {
    return one.sequence() == lineage.last_sequence() &&
           one.target_sequence() == found.manifest().sequence();
  });
  return is_target ? absl::AbortedError(label + " is the latest") : absl::OkStatus();
}

absl::Status Unlist(const Catalogue& run, const Listed& checkpoint, Removal removal) {
  TP_RETURN_IF_ERROR(
      CheckMayGo(run, checkpoint, FingerprintOf(checkpoint.manifest().id()), removal));
  return ProtocolOf(run).Unlist(run, checkpoint, removal);
}

absl::Status Delete(const Catalogue& run, const v1::Reference& wanted) {
  TP_ASSIGN_OR_RETURN(const Listed checkpoint, run.Get(wanted));
  const absl::Status unlisted = Unlist(run, checkpoint, Removal::kDelete);
  // A checkpoint that only the second look could read merely seems to have been replaced.
  const absl::Status damage = FromProto(checkpoint.summary.damage());
  if (absl::IsAborted(unlisted) && KindOf(damage) == ErrorKind::kStorage) return damage;
  TP_RETURN_IF_ERROR(unlisted);
  return EmptyTrash(run);
}

absl::Status CheckFit(const Catalogue& run) { return ProtocolOf(run).CheckFit(run); }

absl::Status ClearDeadAttempts(const Catalogue& run) { return ProtocolOf(run).ClearDead(run); }

absl::Status EmptyTrash(const Catalogue& run) { return ProtocolOf(run).EmptyTrash(run); }

}  // namespace tiepoint
