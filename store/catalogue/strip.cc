// How a checkpoint loses its training state, in a folder and in an object store alike. The models'
// files are not touched, so whoever serves them notices nothing.
//
// 1. Mark the name in kStrippingFolder, so that keep_state can finish what a killed strip has left.
// 2. Hold the checkpoint as a reader would. That keeps pruning off, and any second strip.
// 3. See that it is not pinned, not held by anybody else, and not what a job would resume from.
// 4. Write new side files beside the old ones (stripped_files.h). No manifest lists them yet.
// 5. Replace the manifest, in one durable step. This is the strip.
// 6. Repeat step 3, and put the old manifest back if it fails. A reader, a pin and a rollback each
//    leave their sign first and then read the manifest, so in a race one side sees the other.
// 7. Remove the files that the manifest no longer lists, and then the mark.

#include "store/catalogue/strip.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/catalogue/commit_protocol.h"
#include "store/catalogue/holds.h"
#include "store/catalogue/line.h"
#include "store/catalogue/own_files.h"
#include "store/format/manifest.h"
#include "store/format/stripped_files.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

// Whether a job would resume from `whole`, now or once a newer commit has proved damaged or has
// been undone.
absl::StatusOr<bool> IsResumedFrom(const Catalogue& run, const Listed& whole) {
  TP_ASSIGN_OR_RETURN(Catalogue::Scanned scanned, run.Scan());
  Listing& listing = scanned.checkpoints;
  const Listed* own = nullptr;
  for (std::shared_ptr<const Listed>& one : listing) {
    if (one->summary.stored_name() != whole.summary.stored_name()) continue;
    // In step 6 the listing has it stripped already.
    const auto as_before = std::make_shared<Listed>(*one);
    *as_before->summary.mutable_manifest() = whole.manifest();
    one = as_before;
    own = one.get();
  }
  for (;;) {
    const Listed* latest = Latest(listing, /*with_state=*/true);
    if (latest == nullptr) return false;
    if (latest == own) break;
    // A commit in a folder may be undone for as long as its attempt lives.
    TP_ASSIGN_OR_RETURN(const bool is_in_doubt,
                        run.storage().IsLeased(run.Path(kLeaseFolder, latest->manifest().id())));
    const absl::Status has_files = CheckFileSizes(run.storage(), *latest);
    if (!absl::IsDataLoss(has_files)) TP_RETURN_IF_ERROR(has_files);
    if (has_files.ok() && !is_in_doubt) return false;
    std::erase_if(listing, [&](const auto& one) { return one.get() == latest; });
  }
  // A newer commit that could not be read just now is then the real cause.
  for (const auto& one : listing) {
    const absl::Status damage = DamageOf(one->summary);
    if (KindOf(damage) == ErrorKind::kStorage) return damage;
  }
  return true;
}

// Steps 3 and 6.
absl::Status CheckMayStrip(const Catalogue& run, const Listed& checkpoint,
                           const std::string& holder) {
  const std::string label = absl::StrCat("checkpoint ", Quote(checkpoint.summary.name()));
  TP_ASSIGN_OR_RETURN(const bool is_held, IsHeld(run, checkpoint.manifest(), holder));
  if (is_held) return absl::AbortedError(label + " is being read; strip it once that has ended");
  if (checkpoint.manifest().has_stripped()) return absl::OkStatus();
  TP_ASSIGN_OR_RETURN(const FileStatus pin,
                      run.storage().Stat(run.Path(kPinFolder, checkpoint.summary.stored_name())));
  if (pin.kind != FileStatus::Kind::kAbsent) return PinnedError(checkpoint.summary.name());
  TP_ASSIGN_OR_RETURN(const bool is_needed, IsResumedFrom(run, checkpoint));
  if (!is_needed) return absl::OkStatus();
  return absl::FailedPreconditionError(
      label + " is the one that a job would resume from, so it keeps its training state. For its " +
      "weights alone, use `tiepoint export`");
}

// Steps 4 to 6. Returns the new manifest.
absl::StatusOr<v1::Manifest> ReplaceManifest(const Catalogue& run, const Listed& whole,
                                             const std::string& holder, Revision& revision,
                                             const ProgressFn& progress) {
  TP_ASSIGN_OR_RETURN(const StoredCheckpoint stored,
                      StoredCheckpoint::Open(OpenerFor(run.shared_storage(), whole.folder),
                                             whole.summary.path(), whole.manifest().id()));
  const auto put = std::bind_front(&Revision::Put, &revision);
  const auto put_manifest = [&](const v1::Manifest& manifest) -> absl::Status {
    TP_ASSIGN_OR_RETURN(const std::string text, EncodeManifest(manifest));
    return PutBytes(put, std::string(kManifestFile), text);
  };
  TP_ASSIGN_OR_RETURN(v1::Manifest stripped, WriteStrippedFiles(stored, put, progress));
  // With a new id, the ranks of one load cannot get one version each.
  stripped.add_earlier_ids(stripped.id());
  stripped.set_id(RandomId());
  // Step 4 can take long, and step 6 is only for the moment that it cannot see.
  TP_RETURN_IF_ERROR(CheckMayStrip(run, whole, holder));
  TP_RETURN_IF_ERROR(put_manifest(stripped));
  const absl::Status still_may = CheckMayStrip(run, whole, holder);
  if (still_may.ok()) return stripped;
  // If this process was frozen for long, another may have done step 7.
  if (CheckFileSizes(run.storage(), whole).ok())
    TP_RETURN_IF_ERROR(put_manifest(stored.manifest()));
  return still_may;
}

}  // namespace

absl::StatusOr<v1::Checkpoint> Strip(const Catalogue& run, const v1::Reference& wanted,
                                     const ProgressFn& progress) {
  // An overwrite that was killed may have left the checkpoint aside.
  TP_RETURN_IF_ERROR(ClearDeadAttempts(run));
  TP_ASSIGN_OR_RETURN(const Listed found, run.GetReadable(wanted));
  v1::Checkpoint result = found.summary;
  if (!HasTrainingState(found.manifest()) && !found.manifest().has_stripped()) return result;
  if (found.linked) {
    return absl::FailedPreconditionError(absl::StrCat(
        Quote(result.path()), " is a symbolic link; strip the checkpoint where it lies"));
  }
  // A refusal leaves no trace.
  const std::string holder = RandomId();
  TP_RETURN_IF_ERROR(CheckMayStrip(run, found, holder));

  Storage& storage = run.storage();
  const std::string mark = run.Path(kStrippingFolder, result.stored_name());
  TP_RETURN_IF_ERROR(storage.MakeDirectories(run.Path(kStrippingFolder)));
  if (const absl::Status marked = storage.Mark(mark); !absl::IsAlreadyExists(marked))
    TP_RETURN_IF_ERROR(marked);
  TP_RETURN_IF_ERROR(storage.SyncDirectory(run.Path(kStrippingFolder)));
  // The newer commit that lets this one go may be of a job that died before its last sync.
  TP_RETURN_IF_ERROR(storage.SyncDirectory(run.Path("")));
  TP_ASSIGN_OR_RETURN(const auto hold, HoldAs(run, found.manifest().id(), holder));
  TP_RETURN_IF_ERROR(CheckMayStrip(run, found, holder));

  TP_RETURN_IF_ERROR(
      storage.commit_protocol().Revise(run, found, [&](Revision& revision) -> absl::Status {
        if (!found.manifest().has_stripped()) {
          TP_ASSIGN_OR_RETURN(*result.mutable_manifest(),
                              ReplaceManifest(run, found, holder, revision, progress));
          run.Log(absl::StrCat("stripped ", Quote(result.name())));
        }
        return revision.Remove(StraysOf(result.manifest()));
      }));
  TP_RETURN_IF_ERROR(storage.Remove(mark));
  return result;
}

absl::StatusOr<Listing> FindUnfinishedStrips(const Catalogue& run) {
  TP_ASSIGN_OR_RETURN(const auto names, run.storage().List(run.Path(kStrippingFolder)));
  Listing unfinished;
  for (const std::string& name : names) {
    if (!CheckName("", name).ok()) continue;
    TP_ASSIGN_OR_RETURN(std::optional<Listed> found, run.FindStored(name));
    if (!found) TP_RETURN_IF_ERROR(run.storage().Remove(run.Path(kStrippingFolder, name)));
    if (found && found->manifest().has_stripped())
      unfinished.push_back(std::make_shared<Listed>(*std::move(found)));
  }
  return unfinished;
}

}  // namespace tiepoint
