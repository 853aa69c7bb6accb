// How a checkpoint comes to be in a folder, whole or not at all.
//
// 1. Take a lease, then make a staging folder, both under a fresh id. Whoever finds staging without
//    a live lease may clear it, and does so by renaming it away first. That rename and ours in
//    step 6 cannot both succeed, so even a wrong guess never commits half a folder.
// 2. Create the tensor files. Each writer writes and syncs its windows of them.
// 3. Write and sync the side files.
// 4. Claim a sequence number, then write and sync the manifest.
// 5. Sync the staging folders. Without this, a power cut could keep the rename of step 6 and lose
//    names inside the folder.
// 6. Rename staging to the checkpoint's name, without replacing. This is the commit: of two jobs
//    that race for a name, one wins. To overwrite, exchange the two folders instead. Where that is
//    not offered, first move the old one to where readers look when the name is absent.
// 7. Sync the run's folder, which makes the commit durable. If that fails, undo step 6, so that an
//    error means "not saved". If that fails too, the outcome is unknown.
// 8. Only now retire what was replaced (folder_retirement.cc).
//
// After an exchange, staging holds the old checkpoint and whatever people have put into it. So an
// overwrite first leaves a durable note, overwrites/ID/NAME, and staging that has one is retired
// instead of discarded.

#include "store/folder/folder_commit.h"

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "tiepoint/shard/errors.h"
#include "store/catalogue/own_files.h"
#include "store/names.h"

namespace tiepoint {
namespace folder {
namespace {

// Takes an attempt's staging away, so that it cannot be committed any more.
absl::Status RemoveStaging(const Catalogue& run, std::string_view id) {
  Storage& storage = run.storage();
  const std::string staging = run.Path(kStagingFolder, id);
  const std::string fenced = staging + ".fenced";
  const std::string note = run.Path(kOverwriteFolder, id);
  // Before looking for the note, which a live attempt may be about to write.
  const absl::Status moved = storage.Rename(staging, fenced);
  if (!absl::IsNotFound(moved)) TP_RETURN_IF_ERROR(moved);
  // It may have committed just now, and what it replaced must outlast that until it is durable.
  TP_RETURN_IF_ERROR(storage.SyncDirectory(run.Path("")));
  TP_ASSIGN_OR_RETURN(const auto names, storage.List(note));
  if (names.empty()) {
    TP_RETURN_IF_ERROR(Discard(run, fenced));
  } else {
    TP_RETURN_IF_ERROR(BeginRetiring(run, id, names.front(), fenced));
    TP_RETURN_IF_ERROR(storage.SyncDirectory(run.Path(kStagingFolder)));
  }
  return storage.Remove(note);
}

// Puts back or retires what an interrupted overwrite left aside.
absl::Status ResolveReplaced(const Catalogue& run, std::string_view name, std::string_view lease) {
  Storage& storage = run.storage();
  const std::string aside = run.Path(kReplacedFolder, name);
  const absl::Status restored = storage.Rename(aside, run.Path(name));
  if (absl::IsNotFound(restored)) return absl::OkStatus();
  if (!absl::IsAlreadyExists(restored)) TP_RETURN_IF_ERROR(restored);
  TP_RETURN_IF_ERROR(storage.SyncDirectory(run.Path("")));
  TP_ASSIGN_OR_RETURN(const std::optional<Listed> current, run.Find(name));
  if (!current || current->folder == aside) return absl::OkStatus();
  TP_RETURN_IF_ERROR(BeginRetiring(run, lease, name, aside));
  return FinishRetiring(run, lease);
}

class FolderAttempt : public Attempt {
 public:
  FolderAttempt(const Catalogue& run, std::string name, bool overwrite)
      : Attempt(run, std::move(name)),
        overwrite_(overwrite),
        staging_(run_.Path(kStagingFolder, id_)) {}

  ~FolderAttempt() override {
    if (lease_ == nullptr || !may_discard_) return;
    if (!replaces_) {
      // On a full disk the rename can fail where removing still works.
      if (!Discard(run_, staging_).ok()) storage_.Remove(staging_).IgnoreError();
      return;
    }
    absl::Status status = RemoveStaging(run_, id_);
    status.Update(FinishRetiring(run_, id_));
    if (!status.ok()) {
      run_.Warn("overwrite", absl::StrCat("could not clear up after overwriting ", Quote(name_),
                                          ": ", status.message()));
    }
  }

  absl::Status Begin(const FilePlan& plan) {
    TP_RETURN_IF_ERROR(CheckFit(run_));
    // Before writing, as the room may be needed. Somebody else's leftovers must not stop this save.
    if (const absl::Status cleared = ClearDeadAttempts(run_); !cleared.ok()) {
      run_.Warn("dead attempts",
                absl::StrCat("could not clear up after earlier saves: ", cleared.message()));
    }
    TP_RETURN_IF_ERROR(CheckTarget().status());
    for (const std::string_view folder :
         {kLeaseFolder, kStagingFolder, kClaimFolder, kTrashFolder, kCommittedFolder}) {
      TP_RETURN_IF_ERROR(storage_.MakeDirectories(run_.Path(folder)));
    }
    TP_ASSIGN_OR_RETURN(lease_, storage_.TakeLease(run_.Path(kLeaseFolder, id_)));
    TP_RETURN_IF_ERROR(storage_.MakeDirectory(staging_));
    folders_ = plan.folders;
    for (const std::string& folder : folders_) {
      TP_RETURN_IF_ERROR(storage_.MakeDirectory(JoinPath(staging_, folder)));
    }
    for (const PlannedFile& file : plan.files) {
      files_.push_back({JoinPath(staging_, file.path), file.size});
      TP_RETURN_IF_ERROR(storage_.Create(files_.back().path, file.size).status());
    }
    return absl::OkStatus();
  }

  // In place of Begin and Commit.
  absl::Status Amend(const Listed& old, const Contents& contents) {
    amended_ = old.summary.manifest().id();
    FilePlan plan{.folders = OwnPaths(contents.manifest).folders};
    plan.folders.erase("");
    TP_RETURN_IF_ERROR(Begin(plan));
    for (const v1::StoredFile& file : contents.manifest.files()) {
      if (contents.side_files.contains(file.path())) continue;
      TP_RETURN_IF_ERROR(
          storage_.Link(JoinPath(old.folder, file.path()), JoinPath(staging_, file.path())));
    }
    return Commit(contents).status();
  }

  absl::StatusOr<v1::Checkpoint> Commit(Contents contents) override {
    for (const auto& [path, bytes] : contents.side_files) {
      TP_RETURN_IF_ERROR(WriteFile(storage_, JoinPath(staging_, path), bytes));
    }
    TP_ASSIGN_OR_RETURN(const std::string text, Stamp(contents.manifest));
    TP_RETURN_IF_ERROR(WriteFile(storage_, JoinPath(staging_, kManifestFile), text));
    for (const std::string& folder : folders_) {
      TP_RETURN_IF_ERROR(storage_.SyncDirectory(JoinPath(staging_, folder)));
    }
    TP_RETURN_IF_ERROR(storage_.SyncDirectory(staging_));
    TP_ASSIGN_OR_RETURN(replaces_, CheckTarget());
    // It matters only to somebody who may not enter the checkpoint's folder.
    storage_.Mark(run_.Path(kCommittedFolder, name_)).IgnoreError();
    TP_RETURN_IF_ERROR(replaces_ ? Replace() : Publish());
    return Summarise(std::move(contents.manifest));
  }

 private:
  // Whether there is a checkpoint to replace.
  absl::StatusOr<bool> CheckTarget() const {
    if (amended_) {
      TP_RETURN_IF_ERROR(CheckIsAmended(run_.Path(name_)));
      return true;
    }
    TP_ASSIGN_OR_RETURN(const std::optional<Listed> old, run_.Find(name_));
    if (!old) {
      TP_ASSIGN_OR_RETURN(const bool taken, storage_.Exists(run_.Path(name_)));
      if (taken) return NameTaken("choose another name, or remove it");
      return false;
    }
    if (!overwrite_) return NameTaken("choose another name, or ask to overwrite");
    if (old->summary.pinned()) return PinnedError(name_);
    return true;
  }

  // An amendment must not take the place of a newer save.
  absl::Status CheckIsAmended(const std::string& folder) const {
    if (!amended_) return absl::OkStatus();
    TP_ASSIGN_OR_RETURN(const std::optional<Listed> found, run_.Examine(name_, folder));
    if (found && found->summary.manifest().id() == *amended_) return absl::OkStatus();
    const absl::Status damage = found ? FromProto(found->summary.damage()) : absl::OkStatus();
    if (KindOf(damage) == ErrorKind::kStorage) return damage;
    return absl::AbortedError(
        absl::StrCat("checkpoint ", Quote(name_), " has just been deleted or replaced"));
  }

  absl::Status Publish() {
    const std::string target = run_.Path(name_);
    // A pin outlives a folder that was removed by hand, and is not meant for its successor.
    if (!amended_) TP_RETURN_IF_ERROR(storage_.Remove(run_.Path(kPinFolder, name_)));
    const absl::Status renamed = storage_.Rename(staging_, target);
    if (!renamed.ok()) {
      // NFS can report failure for a rename that it repeated after it had worked.
      const std::optional<Listed> there = run_.Find(name_).value_or(std::nullopt);
      if (!there || there->summary.manifest().id() != id_) {
        return absl::IsAlreadyExists(renamed) ? NameTaken("another job has just saved it")
                                              : renamed;
      }
    }
    return Settle([&] { return storage_.Rename(target, staging_); });
  }

  absl::Status Replace() {
    TP_RETURN_IF_ERROR(ResolveReplaced(run_, name_, id_));
    TP_RETURN_IF_ERROR(storage_.MakeDirectories(JoinPath(run_.Path(kOverwriteFolder, id_), name_)));
    const std::string target = run_.Path(name_);
    const absl::Status exchanged = storage_.Exchange(staging_, target);
    if (exchanged.ok())
      return Settle([&] { return storage_.Exchange(staging_, target); }, CheckIsAmended(staging_));
    if (!absl::IsUnimplemented(exchanged)) return exchanged;

    const std::string aside = run_.Path(kReplacedFolder, name_);
    TP_RETURN_IF_ERROR(storage_.MakeDirectories(run_.Path(kReplacedFolder)));
    TP_RETURN_IF_ERROR(storage_.Rename(target, aside));
    absl::Status status = CheckIsAmended(aside);
    if (status.ok()) status = Publish();
    if (KindOf(status) == ErrorKind::kOutcomeUnknown) return status;
    // Readers find the right one whether or not this works, and the next attempt does it again.
    (status.ok() ? BeginRetiring(run_, id_, name_, aside) : storage_.Rename(aside, target))
        .IgnoreError();
    return status;
  }

  // Step 7. A `status` that is a failure undoes the commit too.
  absl::Status Settle(absl::FunctionRef<absl::Status()> undo, absl::Status status = {}) {
    if (status.ok()) status = storage_.SyncDirectory(run_.Path(""));
    if (status.ok()) return status;
    // Until the run's folder is synced, a power cut may bring back either folder under the name, so
    // neither may lose a file. ClearDead syncs before it clears.
    may_discard_ = undo().ok() && storage_.SyncDirectory(run_.Path("")).ok();
    if (may_discard_) return status;
    return OutcomeUnknownError(absl::StrCat(
        "checkpoint ", Quote(name_), " may or may not outlast a power cut: ", status.message()));
  }

  const bool overwrite_;
  const std::string staging_;
  std::set<std::string> folders_;
  std::unique_ptr<Lease> lease_;
  std::optional<std::string> amended_;  // the id of that checkpoint
  bool replaces_ = false;
  bool may_discard_ = true;
};

}  // namespace

}  // namespace folder

absl::StatusOr<std::unique_ptr<Attempt>> FolderCommit::Begin(const Catalogue& run, std::string name,
                                                             bool overwrite,
                                                             const FilePlan& plan) const {
  auto attempt = std::make_unique<folder::FolderAttempt>(run, std::move(name), overwrite);
  TP_RETURN_IF_ERROR(attempt->Begin(plan));
  return attempt;
}

absl::Status FolderCommit::Amend(const Catalogue& run, const Listed& old,
                                 const Contents& contents) const {
  return folder::FolderAttempt(run, old.summary.name(), /*overwrite=*/true).Amend(old, contents);
}

absl::Status FolderCommit::Fence(const Catalogue& run, std::string_view /*name*/,
                                 std::string_view attempt) const {
  TP_RETURN_IF_ERROR(folder::RemoveStaging(run, attempt));
  // The next save tries this again, and reports a failure.
  folder::FinishRetiring(run, attempt).IgnoreError();
  return absl::OkStatus();
}

absl::Status FolderCommit::ClearDead(const Catalogue& run) const {
  Storage& storage = run.storage();
  TP_ASSIGN_OR_RETURN(const auto holders, storage.List(run.Path(kLeavingFolder)));
  TP_ASSIGN_OR_RETURN(const auto replaced, storage.List(run.Path(kReplacedFolder)));
  std::set<std::string> ids;
  for (const std::string& holder : holders) ids.insert(holder.substr(0, holder.find('-')));
  for (const std::string_view folder :
       {kStagingFolder, kOverwriteFolder, kRetiringFolder, kLeaseFolder}) {
    TP_ASSIGN_OR_RETURN(const auto names, storage.List(run.Path(folder)));
    for (const std::string& name : names) ids.insert(name.substr(0, name.find('.')));
  }
  // Such as a file browser's hidden files.
  std::erase_if(ids, [](const std::string& id) { return !CheckName("", id).ok(); });
  bool any_live = false;
  absl::Status status;
  for (const std::string& id : ids) {
    TP_ASSIGN_OR_RETURN(const bool live, storage.IsLeased(run.Path(kLeaseFolder, id)));
    any_live |= live;
    if (live) continue;
    status.Update(folder::RemoveStaging(run, id));
    status.Update(folder::FinishRetiring(run, id));
    for (const std::string& holder : holders) {
      if (!holder.starts_with(id)) continue;
      const absl::Status left = folder::FinishLeaving(run, holder, Removal::kPrune);
      if (KindOf(left) == ErrorKind::kStorage) status.Update(left);
    }
    status.Update(storage.Remove(run.Path(kLeaseFolder, id)));
  }
  // A live attempt may be in the middle of an overwrite.
  if (!any_live) {
    for (const std::string& name : replaced)
      status.Update(folder::ResolveReplaced(run, name, RandomId()));
  }
  status.Update(EmptyTrash(run));
  return status;
}

const FolderCommit& FolderCommit::Get() {
  static const auto* const protocol = new FolderCommit;
  return *protocol;
}

}  // namespace tiepoint
