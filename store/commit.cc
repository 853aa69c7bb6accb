// How a checkpoint comes to be, whole or not at all.
//
// 1. Take a lease, then make a staging folder, both under a fresh id. Whoever finds staging without
//    a live lease may clear it, and does so by renaming it away first. That rename and ours in
//    step 6 cannot both succeed, so even a wrong guess never commits half a folder.
// 2. The writer writes and syncs the tensor files.
// 3. Write and sync the side files.
// 4. Claim a sequence number, then write and sync the manifest.
// 5. Sync the staging folders. Without this, a power cut could keep the rename of step 6 and lose
//    names inside the folder.
// 6. Rename staging to the checkpoint's name, without replacing. This is the commit: of two jobs
//    that race for a name, one wins. To overwrite, exchange the two folders instead. Where that is
//    not offered, first move the old one to where readers look when the name is absent.
// 7. Sync the run's folder, which makes the commit durable. If that fails, undo step 6, so that an
//    error means "not saved". If that fails too, the outcome is unknown.
// 8. Only now discard what was replaced.

#include "store/commit.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/util/time_util.h"
#include "shard/errors.h"
#include "shard/status_macros.h"
#include "shard/text.h"
#include "store/manifest.h"
#include "store/names.h"

namespace tiepoint {
namespace {

absl::StatusOr<std::set<int64_t>> ListClaims(const Catalogue& run) {
  TP_ASSIGN_OR_RETURN(const auto names, run.storage().List(run.Path(kClaimFolder)));
  std::set<int64_t> claims;
  for (const std::string& name : names) {
    if (int64_t number = 0; absl::SimpleAtoi(name, &number)) claims.insert(number);
  }
  return claims;
}

absl::Status NameTaken(const Storage& storage, std::string_view folder, std::string_view advice) {
  return absl::AlreadyExistsError(absl::StrCat(Quote(storage.Locate(folder)), " exists", advice));
}

// Puts back or discards what an interrupted overwrite left aside.
absl::Status ResolveReplaced(const Catalogue& run, std::string_view name) {
  Storage& storage = run.storage();
  const std::string aside = run.Path(kReplacedFolder, name);
  const absl::Status restored = storage.Rename(aside, run.Path(name));
  if (absl::IsNotFound(restored)) return absl::OkStatus();
  if (!absl::IsAlreadyExists(restored)) TP_RETURN_IF_ERROR(restored);
  TP_RETURN_IF_ERROR(storage.SyncDirectory(run.Path("")));
  TP_ASSIGN_OR_RETURN(const std::optional<Listed> current, run.Find(name));
  return current && current->folder != aside ? run.Discard(aside) : absl::OkStatus();
}

}  // namespace

Attempt::Attempt(Catalogue run, std::string name, bool overwrite, std::set<std::string> folders)
    : run_(std::move(run)),
      storage_(run_.storage()),
      name_(std::move(name)),
      overwrite_(overwrite),
      folders_(std::move(folders)),
      id_(RandomId()),
      staging_(run_.Path(kStagingFolder, id_)) {}

absl::StatusOr<std::unique_ptr<Attempt>> Attempt::Begin(Catalogue run, std::string name,
                                                        bool overwrite,
                                                        std::set<std::string> folders) {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", name));
  std::unique_ptr<Attempt> attempt(
      new Attempt(std::move(run), std::move(name), overwrite, std::move(folders)));
  const Catalogue& catalogue = attempt->run_;
  Storage& storage = attempt->storage_;
  TP_RETURN_IF_ERROR(attempt->CheckTarget().status());
  for (const std::string_view folder : {kLeaseFolder, kStagingFolder, kClaimFolder, kTrashFolder}) {
    TP_RETURN_IF_ERROR(storage.MakeDirectories(catalogue.Path(folder)));
  }
  // Before writing, as the room may be needed. Somebody else's leftovers must not stop this save.
  if (const absl::Status cleared = ClearDeadAttempts(catalogue); !cleared.ok()) {
    LOG(WARNING) << "could not clear dead attempts: " << cleared.message();
  }
  TP_ASSIGN_OR_RETURN(attempt->lease_,
                      storage.TakeLease(catalogue.Path(kLeaseFolder, attempt->id_)));
  TP_RETURN_IF_ERROR(storage.MakeDirectory(attempt->staging_));
  for (const std::string& folder : attempt->folders_) {
    TP_RETURN_IF_ERROR(storage.MakeDirectory(JoinPath(attempt->staging_, folder)));
  }
  return attempt;
}

Attempt::~Attempt() {
  if (lease_ == nullptr || !may_discard_) return;
  // On a full disk the rename can fail where removing still works.
  if (!run_.Discard(staging_).ok()) storage_.Remove(staging_).IgnoreError();
}

absl::StatusOr<bool> Attempt::CheckTarget() const {
  TP_ASSIGN_OR_RETURN(const std::optional<Listed> old, run_.Find(name_));
  if (!old) {
    TP_ASSIGN_OR_RETURN(const bool taken, storage_.Exists(run_.Path(name_)));
    if (!taken) return false;
    return NameTaken(storage_, run_.Path(name_), "; choose another name, or remove it");
  }
  if (!overwrite_) {
    return NameTaken(storage_, run_.Path(name_), "; choose another name, or ask to overwrite");
  }
  if (old->summary.pinned()) return PinnedError(name_);
  return true;
}

absl::StatusOr<int64_t> Attempt::ClaimSequence() const {
  TP_ASSIGN_OR_RETURN(const std::vector<Listed> listed, run_.List());
  int64_t number = listed.empty() ? 0 : listed.back().summary.manifest().sequence();
  const auto claim_path = [&](int64_t n) { return run_.Path(kClaimFolder, absl::StrCat(n)); };
  TP_ASSIGN_OR_RETURN(std::set<int64_t> claims, ListClaims(run_));
  for (bool won = false; !won;) {
    number = std::max(number, claims.empty() ? 0 : *claims.rbegin()) + 1;
    // It needs no sync: if a power cut loses it, the manifest that it went into still counts.
    const absl::Status created = storage_.Create(claim_path(number), 0).status();
    if (!absl::IsAlreadyExists(created)) TP_RETURN_IF_ERROR(created);
    // Old claims are removed, so creating one proves nothing unless it is still the highest.
    TP_ASSIGN_OR_RETURN(claims, ListClaims(run_));
    won = created.ok() && claims.upper_bound(number) == claims.end();
  }
  for (const int64_t claim : claims) {
    if (claim < number) storage_.Remove(claim_path(claim)).IgnoreError();
  }
  return number;
}

absl::StatusOr<v1::Checkpoint> Attempt::Commit(Contents contents) {
  for (const auto& [path, bytes] : contents.side_files) {
    TP_RETURN_IF_ERROR(WriteFile(storage_, JoinPath(staging_, path), bytes));
  }
  v1::Manifest& manifest = contents.manifest;
  TP_ASSIGN_OR_RETURN(const int64_t sequence, ClaimSequence());
  manifest.set_sequence(sequence);
  manifest.set_id(id_);
  *manifest.mutable_time() = google::protobuf::util::TimeUtil::GetCurrentTime();
  TP_ASSIGN_OR_RETURN(const std::string text, EncodeManifest(manifest));
  TP_RETURN_IF_ERROR(WriteFile(storage_, JoinPath(staging_, kManifestFile), text));

  for (const std::string& folder : folders_) {
    TP_RETURN_IF_ERROR(storage_.SyncDirectory(JoinPath(staging_, folder)));
  }
  TP_RETURN_IF_ERROR(storage_.SyncDirectory(staging_));

  TP_ASSIGN_OR_RETURN(const bool replaces, CheckTarget());
  TP_RETURN_IF_ERROR(replaces ? Replace() : Publish());

  v1::Checkpoint summary;
  summary.set_name(name_);
  summary.set_path(storage_.Locate(run_.Path(name_)));
  *summary.mutable_manifest() = std::move(manifest);
  return summary;
}

absl::Status Attempt::Publish() {
  const std::string target = run_.Path(name_);
  // A pin outlives a folder that was removed by hand, and is not meant for its successor.
  TP_RETURN_IF_ERROR(storage_.Remove(run_.Path(kPinFolder, name_)));
  const absl::Status renamed = storage_.Rename(staging_, target);
  if (!renamed.ok()) {
    // NFS can report failure for a rename that it repeated after it had worked.
    const absl::StatusOr<std::optional<Listed>> found = run_.Find(name_);
    const std::optional<Listed> there = found.value_or(std::nullopt);
    if (!there || there->summary.manifest().id() != id_) {
      if (!absl::IsAlreadyExists(renamed)) return renamed;
      return NameTaken(storage_, target, "; another job has just saved it");
    }
  }
  return Settle(storage_.SyncDirectory(run_.Path("")),
                [&] { return storage_.Rename(target, staging_); });
}

absl::Status Attempt::Replace() {
  TP_RETURN_IF_ERROR(ResolveReplaced(run_, name_));
  const std::string target = run_.Path(name_);
  const absl::Status exchanged = storage_.Exchange(staging_, target);
  if (exchanged.ok()) {
    return Settle(storage_.SyncDirectory(run_.Path("")),
                  [&] { return storage_.Exchange(staging_, target); });
  }
  if (!absl::IsUnimplemented(exchanged)) return exchanged;

  const std::string aside = run_.Path(kReplacedFolder, name_);
  TP_RETURN_IF_ERROR(storage_.MakeDirectories(run_.Path(kReplacedFolder)));
  TP_RETURN_IF_ERROR(storage_.Rename(target, aside));
  absl::Status status = storage_.SyncDirectory(run_.Path(kReplacedFolder));
  if (status.ok()) status = Publish();
  if (KindOf(status) == ErrorKind::kOutcomeUnknown) return status;
  // Readers find the right one whether or not this works, and the next attempt does it again.
  (status.ok() ? run_.Discard(aside) : storage_.Rename(aside, target)).IgnoreError();
  return status;
}

absl::Status Attempt::Settle(absl::Status status, absl::FunctionRef<absl::Status()> undo) {
  if (status.ok()) return status;
  const absl::Status undone = undo();
  // Until the run's folder is synced, a power cut may bring back either folder under the name, so
  // neither may lose a file. ClearDeadAttempts syncs before it clears.
  may_discard_ = undone.ok() && storage_.SyncDirectory(run_.Path("")).ok();
  if (undone.ok()) return status;
  return OutcomeUnknownError(
      absl::StrCat("checkpoint ", Quote(name_),
                   " is listed but may not survive a power cut: ", status.message()));
}

absl::Status ClearDeadAttempts(const Catalogue& run) {
  Storage& storage = run.storage();
  std::set<std::string> ids;
  for (const std::string_view folder : {kStagingFolder, kLeaseFolder}) {
    TP_ASSIGN_OR_RETURN(const auto names, storage.List(run.Path(folder)));
    ids.insert(names.begin(), names.end());
  }
  bool any_live = false;
  absl::Status status;
  for (const std::string& id : ids) {
    TP_ASSIGN_OR_RETURN(const bool live, storage.IsLeased(run.Path(kLeaseFolder, id)));
    any_live |= live;
    if (live) continue;
    // It may hold a checkpoint whose replacement or deletion is not durable yet.
    TP_RETURN_IF_ERROR(storage.SyncDirectory(run.Path("")));
    status.Update(run.Discard(run.Path(kStagingFolder, id)));
    status.Update(storage.Remove(run.Path(kLeaseFolder, id)));
  }
  // A live attempt may be in the middle of an overwrite.
  if (!any_live) {
    TP_ASSIGN_OR_RETURN(const auto names, storage.List(run.Path(kReplacedFolder)));
    for (const std::string& name : names) status.Update(ResolveReplaced(run, name));
  }
  status.Update(run.EmptyTrash());
  return status;
}

}  // namespace tiepoint
