// How a checkpoint comes to be in a folder, whole or not at all.
//
// 1. Take a lease, then make a staging folder, both under a fresh id. Whoever finds staging without
//    a live lease may clear it, and does so by renaming it away first. That rename and ours in
//    step 6 cannot both succeed, so even a wrong guess never commits half a folder.
// 2. Create the tensor files. Each writer writes and syncs its windows of them.
// 3. Write and sync the side files. Like the calls within steps 2 and 5, these run side by side.
// 4. Claim a sequence number, then write and sync the manifest.
// 5. Sync the staging folders. Without this, a power cut could keep the rename of step 6 and lose
//    names inside the folder.
// 6. Rename staging to the checkpoint's name, without replacing. This is the commit: of two jobs
//    that race for a name, one wins. To overwrite, exchange the two folders instead. Where that is
//    not offered, first move the old one to where readers look when the name is absent.
//    A diverged or abandoned checkpoint that gives its name up is renamed before, with its pin.
// 7. Sync the run's folder, which makes the commit durable. If that fails, undo step 6, so that an
//    error means "not saved". If that fails too, the outcome is unknown.
// 8. Only now retire what was replaced (folder_retirement.cc).
//
// After an exchange, staging holds the old checkpoint and whatever people have put into it. So an
// overwrite first leaves a durable note, overwrites/ID/NAME, and staging that has one is retired
// instead of discarded.

#include "store/folder/folder_commit.h"

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace folder {
namespace {

// Takes an attempt's staging away, so that it cannot be committed any more.
absl::Status RemoveStaging(const Catalogue& run, std::string_view id) {
  Storage& storage = run.storage();
  const std::string staging = run.Path(kStagingFolder, id);
  const std::string fenced = staging + ".fenced";
  const std::string note = run.Path(kOverwriteFolder, id);
  // Fence the staging before looking for the note, which a live attempt may be about to write.
  const absl::Status moved = storage.Rename(staging, fenced);
  if (!absl::IsNotFound(moved)) TP_RETURN_IF_ERROR(moved);
  // The attempt may have committed just now. What it replaced must stay until that is durable.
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
  TP_ASSIGN_OR_RETURN(const std::optional<Listed> current, run.FindStored(name));
  if (!current || current->folder == aside) return absl::OkStatus();
  TP_RETURN_IF_ERROR(BeginRetiring(run, lease, name, aside));
  return FinishRetiring(run, lease);
}

// Which of a run's private folders exist. One listing costs less than a look at each.
class PrivateFolders {
 public:
  explicit PrivateFolders(const Catalogue& run)
      : names_(run.storage().List(run.Path(kPrivateFolder))) {}

  // False if that is not known.
  bool Has(std::string_view folder) const {
    return names_.ok() && std::ranges::binary_search(*names_, folder.substr(folder.find('/') + 1));
  }
  bool Lacks(std::string_view folder) const { return names_.ok() && !Has(folder); }

 private:
  const absl::StatusOr<std::vector<std::string>> names_;
};

absl::Status ClearDead(const Catalogue& run, const PrivateFolders& present) {
  Storage& storage = run.storage();
  // The leases are always listed, as they tell whether anybody is alive by now.
  const auto list = [&](std::string_view folder) -> absl::StatusOr<std::vector<std::string>> {
    if (folder != kLeaseFolder && present.Lacks(folder)) return std::vector<std::string>();
    return storage.List(run.Path(folder));
  };
  TP_ASSIGN_OR_RETURN(const auto holders, list(kLeavingFolder));
  TP_ASSIGN_OR_RETURN(const auto replaced, list(kReplacedFolder));
  std::set<std::string> ids;
  for (const std::string& holder : holders) ids.insert(holder.substr(0, holder.find('-')));
  for (const std::string_view folder :
       {kStagingFolder, kOverwriteFolder, kRetiringFolder, kLeaseFolder}) {
    TP_ASSIGN_OR_RETURN(const auto names, list(folder));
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
    status.Update(RemoveStaging(run, id));
    status.Update(FinishRetiring(run, id));
    for (const std::string& holder : holders) {
      if (!holder.starts_with(id)) continue;
      const absl::Status left = FinishLeaving(run, holder, Removal::kPrune);
      if (KindOf(left) == ErrorKind::kStorage) status.Update(left);
    }
    status.Update(storage.Remove(run.Path(kLeaseFolder, id)));
  }
  // A live attempt may be in the middle of an overwrite.
  if (!any_live) {
    for (const std::string& name : replaced) status.Update(ResolveReplaced(run, name, RandomId()));
  }
  status.Update(EmptyTrash(run));
  return status;
}

// Calls `call` for each of `items`, side by side where the storage gains by that.
template <typename Items, typename Call>
absl::Status ForEachAtOnce(const Storage& storage, const Items& items, Call call) {
  if (items.size() == 1) return call(*items.begin());
  std::vector<const typename Items::value_type*> each;
  each.reserve(items.size());
  for (const auto& item : items) each.push_back(&item);
  return ParallelFor(each.size(), storage.traits().requests_at_once,
                     [&](size_t i, int) { return call(*each[i]); });
}

class FolderAttempt : public Attempt {
 public:
  FolderAttempt(const Catalogue& run, CommitRequest request)
      : Attempt(run, std::move(request)), staging_(run_.Path(kStagingFolder, id_)) {}

  ~FolderAttempt() override {
    if (lease_ == nullptr || !may_discard_) return;
    if (!destination_.replaces) {
      if (is_committed_) return;
      // On a full disk the rename can fail where removing still works.
      if (!Discard(run_, staging_).ok()) storage_.Remove(staging_).IgnoreError();
      return;
    }
    absl::Status status = RemoveStaging(run_, id_);
    status.Update(FinishRetiring(run_, id_));
    if (!status.ok()) {
      run_.Warn("overwrite", absl::StrCat("could not clear up after overwriting ",
                                          Quote(request_.name), ": ", status.message()));
    }
  }

  absl::Status Begin(const FilePlan& plan) {
    TP_RETURN_IF_ERROR(CheckFit(run_));
    const PrivateFolders present(run_);
    // Before writing, as the room may be needed. Somebody else's leftovers must not stop this save.
    if (const absl::Status cleared = ClearDead(run_, present); !cleared.ok()) {
      run_.Warn("dead attempts",
                absl::StrCat("could not clear up after earlier saves: ", cleared.message()));
    }
    TP_RETURN_IF_ERROR(ChooseDestination(run_, request_).status());
    for (const std::string_view folder :
         {kLeaseFolder, kStagingFolder, kClaimFolder, kTrashFolder, kCommittedFolder}) {
      if (!present.Has(folder)) TP_RETURN_IF_ERROR(storage_.MakeDirectories(run_.Path(folder)));
    }
    TP_ASSIGN_OR_RETURN(lease_, storage_.TakeLease(run_.Path(kLeaseFolder, id_)));
    folders_ = plan.folders;
    folders_.insert("");
    for (const std::string& folder : folders_) {
      TP_RETURN_IF_ERROR(storage_.MakeDirectory(JoinPath(staging_, folder)));
      TP_RETURN_IF_ERROR(
          storage_.Withhold(JoinPath(staging_, folder), request_.WithheldFrom(folder)));
    }
    for (const PlannedFile& file : plan.files)
      files_.push_back({JoinPath(staging_, file.path), file.size});
    return ForEachAtOnce(storage_, plan.files, [&](const PlannedFile& file) -> absl::Status {
      const std::string path = JoinPath(staging_, file.path);
      TP_RETURN_IF_ERROR(storage_.Create(path, file.size).status());
      return storage_.Withhold(path, request_.WithheldFrom(file.path));
    });
  }

  std::string folder() const override { return staging_; }

  absl::Status TakeOver(const Listed& other, const std::string& path) override {
    return storage_.Link(JoinPath(other.folder, path), JoinPath(staging_, path));
  }

  absl::StatusOr<v1::Checkpoint> Commit(Contents contents) override {
    const auto write = [&](const std::string& path, std::string_view bytes) {
      return WriteFile(storage_, JoinPath(staging_, path), bytes, request_.WithheldFrom(path));
    };
    TP_RETURN_IF_ERROR(ForEachAtOnce(storage_, contents.side_files, [&](const auto& file) {
      return write(file.first, file.second);
    }));
    TP_ASSIGN_OR_RETURN(const Destination planned,
                        ChooseDestination(run_, request_, contents.manifest));
    TP_ASSIGN_OR_RETURN(const std::string text, Stamp(contents.manifest, planned));
    TP_RETURN_IF_ERROR(write(std::string(kManifestFile), text));
    TP_RETURN_IF_ERROR(ForEachAtOnce(storage_, folders_, [&](const std::string& folder) {
      return storage_.SyncDirectory(JoinPath(staging_, folder));
    }));

    // Choose again, as the syncs take long enough for a pin or another job's commit to come
    // between.
    TP_ASSIGN_OR_RETURN(destination_, ChooseDestination(run_, request_, contents.manifest));
    if (destination_.takes_name != planned.takes_name) return Lost();
    if (destination_.displaced) TP_RETURN_IF_ERROR(Displace(*destination_.displaced));
    // The mark matters only to somebody who may not enter the checkpoint's folder.
    storage_.Mark(run_.Path(kCommittedFolder, name())).IgnoreError();
    TP_RETURN_IF_ERROR(destination_.replaces ? Replace() : Publish());
    is_committed_ = true;
    if (destination_.replaces) storage_.Remove(run_.Path(kLeftoverFolder, name())).IgnoreError();
    return Summarise(std::move(contents.manifest), destination_);
  }

 private:
  const std::string& name() const { return destination_.stored_name; }

  absl::Status Lost() const {
    return NameTakenError(run_, request_.name, "another job has just saved it");
  }

  absl::Status Displace(Listed old) {
    TP_ASSIGN_OR_RETURN(const std::string numbered,
                        FreeNumberedName(run_, name(), old.manifest().sequence()));
    const auto carry_pin = [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const bool is_pinned, storage_.Exists(run_.Path(kPinFolder, name())));
      old.summary.set_stored_name(numbered);
      return is_pinned ? WritePin(run_, old, true) : absl::OkStatus();
    };
    // Carry the pin over before the rename, in case of a crash, and again after it, in case the
    // checkpoint has been pinned in between.
    TP_RETURN_IF_ERROR(storage_.Remove(run_.Path(kPinFolder, numbered)));
    TP_RETURN_IF_ERROR(carry_pin());
    const absl::Status renamed = storage_.Rename(old.folder, run_.Path(numbered));
    if (!absl::IsNotFound(renamed)) TP_RETURN_IF_ERROR(renamed);
    TP_RETURN_IF_ERROR(carry_pin());
    // Another job may have displaced the old checkpoint first. The rename has then moved that job's
    // commit, which must go back.
    TP_ASSIGN_OR_RETURN(const std::optional<Listed> moved, run_.FindStored(numbered));
    if (moved && moved->summary.has_manifest() && moved->manifest().id() != old.manifest().id()) {
      TP_RETURN_IF_ERROR(storage_.Rename(run_.Path(numbered), run_.Path(name())));
      return Lost();
    }
    TP_RETURN_IF_ERROR(storage_.SyncDirectory(run_.Path("")));
    // The prune that follows goes by the last scan.
    return run_.Scan().status();
  }

  // Whether what has just been moved to `folder` is what this attempt may replace.
  absl::Status CheckReplaced(const std::string& folder) const {
    if (request_.supersedes.empty() && request_.overwrite) return absl::OkStatus();
    TP_ASSIGN_OR_RETURN(const std::optional<Listed> found, run_.Examine(name(), folder));
    if (request_.supersedes.empty()) return found ? Lost() : absl::OkStatus();
    if (found && found->manifest().id() == request_.supersedes) return absl::OkStatus();
    const absl::Status damage = found ? FromProto(found->summary.damage()) : absl::OkStatus();
    if (KindOf(damage) == ErrorKind::kStorage) return damage;
    return absl::AbortedError(
        absl::StrCat("checkpoint ", Quote(name()), " has just been deleted or replaced"));
  }

  absl::Status Publish() {
    const std::string target = run_.Path(name());
    // A pin outlives a folder that was displaced or removed by hand, and is not its successor's.
    const std::string pin = run_.Path(kPinFolder, name());
    TP_ASSIGN_OR_RETURN(const bool is_pinned, storage_.Exists(pin));
    if (is_pinned && request_.supersedes.empty()) {
      TP_RETURN_IF_ERROR(storage_.Remove(pin));
      TP_RETURN_IF_ERROR(storage_.SyncDirectory(run_.Path(kPinFolder)));
    }
    const absl::Status renamed = storage_.Rename(staging_, target);
    if (!renamed.ok()) {
      // NFS can report failure for a rename that it repeated after it had worked.
      const std::optional<Listed> there = run_.FindStored(name()).value_or(std::nullopt);
      if (!there || there->manifest().id() != id_)
        return absl::IsAlreadyExists(renamed) ? Lost() : renamed;
    }
    return Settle([&] { return storage_.Rename(target, staging_); });
  }

  absl::Status Replace() {
    TP_RETURN_IF_ERROR(ResolveReplaced(run_, name(), id_));
    TP_RETURN_IF_ERROR(
        storage_.MakeDirectories(JoinPath(run_.Path(kOverwriteFolder, id_), name())));
    const std::string target = run_.Path(name());
    const absl::Status exchanged = storage_.Exchange(staging_, target);
    if (exchanged.ok()) {
      TP_RETURN_IF_ERROR(
          Settle([&] { return storage_.Exchange(staging_, target); }, CheckReplaced(staging_)));
      DiscardReplacedFiles(staging_);
      return absl::OkStatus();
    }
    if (!absl::IsUnimplemented(exchanged)) return exchanged;

    const std::string aside = run_.Path(kReplacedFolder, name());
    TP_RETURN_IF_ERROR(storage_.MakeDirectories(run_.Path(kReplacedFolder)));
    TP_RETURN_IF_ERROR(storage_.Rename(target, aside));
    absl::Status status = CheckReplaced(aside);
    if (status.ok()) status = Publish();
    if (KindOf(status) == ErrorKind::kOutcomeUnknown) return status;
    if (status.ok()) DiscardReplacedFiles(aside);
    // Readers find the right one whether or not this works, and the next attempt does it again.
    (status.ok() ? BeginRetiring(run_, id_, name(), aside) : storage_.Rename(aside, target))
        .IgnoreError();
    return status;
  }

  // Discards the files that the request names in a replaced folder that was no checkpoint. Any file
  // that this misses is kept.
  void DiscardReplacedFiles(const std::string& old) const {
    if (!request_.replaces || storage_.Exists(JoinPath(old, kManifestFile)).value_or(true)) return;
    for (std::filesystem::path path : *request_.replaces) {
      const std::string file = JoinPath(old, path.native());
      if (storage_.Stat(file).value_or(FileStatus()).kind != FileStatus::Kind::kFile) continue;
      Discard(run_, file).IgnoreError();
      while (!(path = path.parent_path()).empty())
        storage_.RemoveIfEmpty(JoinPath(old, path.native())).IgnoreError();
    }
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
        "checkpoint ", Quote(name()), " may or may not outlast a power cut: ", status.message()));
  }

  const std::string staging_;
  std::set<std::string> folders_;
  std::unique_ptr<Lease> lease_;
  Destination destination_;
  bool may_discard_ = true;
  bool is_committed_ = false;
};

}  // namespace

}  // namespace folder

absl::StatusOr<std::unique_ptr<Attempt>> FolderCommit::Begin(const Catalogue& run,
                                                             CommitRequest request,
                                                             const FilePlan& plan) const {
  auto attempt = std::make_unique<folder::FolderAttempt>(run, std::move(request));
  TP_RETURN_IF_ERROR(attempt->Begin(plan));
  return attempt;
}

absl::Status FolderCommit::Fence(const Catalogue& run, std::string_view /*name*/,
                                 std::string_view attempt) const {
  TP_RETURN_IF_ERROR(folder::RemoveStaging(run, attempt));
  // The next save tries this again, and reports a failure.
  folder::FinishRetiring(run, attempt).IgnoreError();
  return absl::OkStatus();
}

absl::Status FolderCommit::ClearDead(const Catalogue& run) const {
  return folder::ClearDead(run, folder::PrivateFolders(run));
}

const FolderCommit& FolderCommit::Get() {
  static const auto* const protocol = new FolderCommit;
  return *protocol;
}

}  // namespace tiepoint
