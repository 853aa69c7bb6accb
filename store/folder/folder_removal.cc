// How a checkpoint leaves a folder.
//
// 1. Take a lease, and rename the checkpoint into leaving/LEASE-FINGERPRINT/. That unlists it.
// 2. Look again. If it has been pinned, replaced or opened since the first look, rename it back.
// 3. Sync the run's folder. No file may go before that, or a power cut could list half of them.
// 4. If it is being deleted by name, move it into the trash whole. If it is being pruned, retire it
//    (folder_retirement.cc), which removes only what the save wrote.
//
// Whoever finds such a folder without a live lease takes up at step 2.

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "store/folder/folder_commit.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace folder {
namespace {

// Steps 2 to 4 for one folder. Sets `refusal` if it went back whole.
absl::Status Settle(const Catalogue& run, const std::string& name, const std::string& held,
                    std::string_view holder, Removal removal, absl::Status& refusal) {
  Storage& storage = run.storage();
  const std::string_view lease = holder.substr(0, holder.find('-'));
  const std::string_view fingerprint = holder.substr(holder.find('-') + 1);
  // Only a delete takes a checkpoint whose manifest cannot be read.
  if (fingerprint == FingerprintOf("")) removal = Removal::kDelete;
  TP_ASSIGN_OR_RETURN(const std::optional<Listed> moved, run.Examine(name, held));
  TP_ASSIGN_OR_RETURN(const FileStatus manifest, storage.Stat(JoinPath(held, kManifestFile)));
  // A folder of relative links cannot be examined once it has moved.
  if (removal == Removal::kDelete && manifest.kind == FileStatus::Kind::kLink) {
    TP_RETURN_IF_ERROR(storage.SyncDirectory(run.Path("")));
    return Discard(run, held);
  }
  if (moved) {
    const absl::Status damage = FromProto(moved->summary.damage());
    if (KindOf(damage) == ErrorKind::kStorage && fingerprint != FingerprintOf("")) return damage;
    refusal = CheckMayGo(run, *moved, fingerprint, removal);
    if (KindOf(refusal) == ErrorKind::kStorage) return refusal;
  }
  if (moved && refusal.ok()) {
    TP_RETURN_IF_ERROR(storage.SyncDirectory(run.Path("")));
    storage.Remove(run.Path(kCommittedFolder, name)).IgnoreError();
    if (removal == Removal::kDelete) return Discard(run, held);
    TP_RETURN_IF_ERROR(BeginRetiring(run, lease, name, held));
    return FinishRetiring(run, lease);
  }
  TP_RETURN_IF_ERROR(storage.Rename(held, run.Path(name)));
  return storage.SyncDirectory(run.Path(""));
}

}  // namespace

absl::Status FinishLeaving(const Catalogue& run, std::string_view holder, Removal removal) {
  const std::string path = run.Path(kLeavingFolder, holder);
  TP_ASSIGN_OR_RETURN(const auto names, run.storage().List(path));
  absl::Status refusal;
  for (const std::string& name : names) {
    TP_RETURN_IF_ERROR(Settle(run, name, JoinPath(path, name), holder, removal, refusal));
  }
  TP_RETURN_IF_ERROR(run.storage().RemoveIfEmpty(path).status());
  return refusal;
}

absl::Status Discard(const Catalogue& run, std::string_view path) {
  Storage& storage = run.storage();
  const auto move = [&] { return storage.Rename(path, run.Path(kTrashFolder, RandomId())); };
  absl::Status status = move();
  if (status.ok()) return status;
  TP_ASSIGN_OR_RETURN(const bool exists, storage.Exists(path));
  if (!exists) return absl::OkStatus();
  if (!absl::IsNotFound(status)) return status;
  TP_RETURN_IF_ERROR(storage.MakeDirectories(run.Path(kTrashFolder)));
  status = move();
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

}  // namespace folder

absl::Status FolderCommit::Unlist(const Catalogue& run, const Listed& checkpoint,
                                  Removal removal) const {
  Storage& storage = run.storage();
  const std::string& name = checkpoint.summary.stored_name();
  const std::string id = RandomId();
  TP_RETURN_IF_ERROR(storage.MakeDirectories(run.Path(kLeaseFolder)));
  TP_ASSIGN_OR_RETURN(const auto lease, storage.TakeLease(run.Path(kLeaseFolder, id)));
  // What an interrupted overwrite left aside would otherwise come back in its place.
  if (const std::string aside = run.Path(kReplacedFolder, name); aside != checkpoint.folder) {
    TP_ASSIGN_OR_RETURN(const bool exists, storage.Exists(aside));
    if (exists) {
      TP_RETURN_IF_ERROR(storage.SyncDirectory(run.Path("")));
      TP_RETURN_IF_ERROR(folder::BeginRetiring(run, id, name, aside));
      TP_RETURN_IF_ERROR(folder::FinishRetiring(run, id));
    }
  }
  // A relative link would lead nowhere once it is moved, and only a delete gets here with a link.
  TP_ASSIGN_OR_RETURN(const FileStatus top, storage.Stat(checkpoint.folder));
  if (top.kind == FileStatus::Kind::kLink && removal == Removal::kDelete) {
    TP_RETURN_IF_ERROR(folder::Discard(run, checkpoint.folder));
    return storage.SyncDirectory(run.Path(""));
  }
  const std::string holder =
      absl::StrCat(id, "-", FingerprintOf(checkpoint.summary.manifest().id()));
  const std::string path = run.Path(kLeavingFolder, holder);
  TP_RETURN_IF_ERROR(storage.MakeDirectories(path));
  absl::Status status = storage.Rename(checkpoint.folder, JoinPath(path, name));
  status.Update(folder::FinishLeaving(run, holder, removal));
  return status;
}

absl::Status FolderCommit::SetPinned(const Catalogue& run, const Listed& checkpoint,
                                     bool pinned) const {
  const std::string& own_name = checkpoint.summary.stored_name();
  // Pinning writes the pin and then looks for the checkpoint; unlisting moves the checkpoint and
  // then looks for the pin. So when the two race, one of them notices, without a lock.
  TP_RETURN_IF_ERROR(WritePin(run, checkpoint, pinned));
  TP_ASSIGN_OR_RETURN(const std::optional<Listed> found, run.FindStored(own_name));
  if (found) return absl::OkStatus();
  run.storage().Remove(run.Path(kPinFolder, own_name)).IgnoreError();
  return absl::NotFoundError(
      absl::StrCat("checkpoint ", Quote(own_name), " has just been removed"));
}

absl::Status FolderCommit::EmptyTrash(const Catalogue& run) const {
  TP_ASSIGN_OR_RETURN(const auto names, run.storage().List(run.Path(kTrashFolder)));
  if (names.empty()) return absl::OkStatus();
  // Otherwise a power cut could put a folder back where it came from, with some of its files.
  TP_RETURN_IF_ERROR(run.storage().SyncDirectory(run.Path(kTrashFolder)));
  absl::Status status;
  for (const std::string& name : names) {
    status.Update(run.storage().Remove(run.Path(kTrashFolder, name)));
  }
  return status;
}

}  // namespace tiepoint
