// How a checkpoint leaves a folder.
//
// 1. Take a lease, and rename the checkpoint into leaving/LEASE-FINGERPRINT/. That unlists it.
// 2. Look again. If it has been pinned, replaced or opened since the first look, rename it back.
// 3. Sync the run's folder. No file may go before that, or a power cut could list half of them.
// 4. Move it into the trash. But if it is being pruned and holds somebody else's files, remove just
//    ours, the manifest last, and rename the rest back.
//
// Whoever finds such a folder without a live lease takes up at step 2.

#include <optional>
#include <ranges>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "shard/errors.h"
#include "shard/status_macros.h"
#include "shard/status_proto.h"
#include "store/commit_protocol.h"
#include "store/names.h"

namespace tiepoint::folder {
namespace {

// What a manifest accounts for, by path within the checkpoint.
struct OwnPaths {
  explicit OwnPaths(const v1::Manifest& manifest) {
    for (const v1::StoredFile& file : manifest.files()) {
      const std::string& path = *files.insert(file.path()).first;
      for (size_t at = path.find('/'); at != std::string::npos; at = path.find('/', at + 1)) {
        folders.insert(path.substr(0, at));
      }
    }
  }

  std::set<std::string> files;
  std::set<std::string> folders = {""};
};

absl::StatusOr<bool> HasOthers(Storage& storage, const std::string& top, const OwnPaths& own) {
  for (const std::string& folder : own.folders) {
    TP_ASSIGN_OR_RETURN(const auto names, storage.List(JoinPath(top, folder)));
    for (const std::string& name : names) {
      const std::string path = JoinPath(folder, name);
      if (path != kManifestFile && !own.files.contains(path) && !own.folders.contains(path)) {
        return true;
      }
    }
  }
  return false;
}

absl::Status RemoveOwn(Storage& storage, const std::string& top, const OwnPaths& own) {
  for (const std::string& file : own.files) TP_RETURN_IF_ERROR(storage.Remove(JoinPath(top, file)));
  for (const std::string& folder : std::views::reverse(own.folders)) {
    const std::string path = JoinPath(top, folder);
    TP_ASSIGN_OR_RETURN(const auto left, storage.List(path));
    TP_RETURN_IF_ERROR(left.empty() ? storage.Remove(path) : storage.SyncDirectory(path));
  }
  TP_RETURN_IF_ERROR(storage.Remove(JoinPath(top, kManifestFile)));
  return storage.SyncDirectory(top);
}

// Steps 2 to 4 for one folder. Sets `refusal` if it went back whole.
absl::Status Settle(const Catalogue& run, const std::string& name, const std::string& held,
                    std::string_view fingerprint, Removal removal, absl::Status& refusal) {
  Storage& storage = run.storage();
  TP_ASSIGN_OR_RETURN(const std::optional<Listed> moved, run.Examine(name, held));
  if (moved) {
    const absl::Status damage = FromProto(moved->summary.damage());
    if (KindOf(damage) == ErrorKind::kStorage && fingerprint != FingerprintOf("")) return damage;
    refusal = CheckMayGo(run, *moved, fingerprint, removal);
    if (KindOf(refusal) == ErrorKind::kStorage) return refusal;
  }
  if (moved && refusal.ok()) {
    TP_RETURN_IF_ERROR(storage.SyncDirectory(run.Path("")));
    if (removal == Removal::kDelete || moved->summary.has_damage()) return absl::OkStatus();
    const OwnPaths own(moved->summary.manifest());
    TP_ASSIGN_OR_RETURN(const bool has_others, HasOthers(storage, held, own));
    if (!has_others) return absl::OkStatus();
    TP_RETURN_IF_ERROR(RemoveOwn(storage, held, own));
  }
  TP_RETURN_IF_ERROR(storage.Rename(held, run.Path(name)));
  return storage.SyncDirectory(run.Path(""));
}

}  // namespace

absl::Status Unlist(const Catalogue& run, const Listed& checkpoint, Removal removal) {
  Storage& storage = run.storage();
  const std::string& name = checkpoint.summary.name();
  // What an interrupted overwrite left aside would otherwise come back in its place.
  if (const std::string aside = run.Path(kReplacedFolder, name); aside != checkpoint.folder) {
    TP_ASSIGN_OR_RETURN(const bool exists, storage.Exists(aside));
    if (exists) TP_RETURN_IF_ERROR(storage.SyncDirectory(run.Path("")));
    if (exists) TP_RETURN_IF_ERROR(Discard(run, aside));
  }
  const std::string id = RandomId();
  const std::string holder =
      absl::StrCat(id, "-", FingerprintOf(checkpoint.summary.manifest().id()));
  TP_RETURN_IF_ERROR(storage.MakeDirectories(run.Path(kLeaseFolder)));
  TP_ASSIGN_OR_RETURN(const auto lease, storage.TakeLease(run.Path(kLeaseFolder, id)));
  const std::string path = run.Path(kLeavingFolder, holder);
  TP_RETURN_IF_ERROR(storage.MakeDirectories(path));
  absl::Status status = storage.Rename(checkpoint.folder, JoinPath(path, name));
  status.Update(FinishLeaving(run, holder, removal));
  return status;
}

absl::Status FinishLeaving(const Catalogue& run, std::string_view holder, Removal removal) {
  const std::string path = run.Path(kLeavingFolder, holder);
  const std::string_view fingerprint = holder.substr(holder.find('-') + 1);
  TP_ASSIGN_OR_RETURN(const auto names, run.storage().List(path));
  absl::Status refusal;
  for (const std::string& name : names) {
    TP_RETURN_IF_ERROR(Settle(run, name, JoinPath(path, name), fingerprint, removal, refusal));
  }
  TP_RETURN_IF_ERROR(Discard(run, path));
  return refusal;
}

absl::Status Discard(const Catalogue& run, std::string_view path) {
  Storage& storage = run.storage();
  TP_ASSIGN_OR_RETURN(const bool exists, storage.Exists(path));
  if (!exists) return absl::OkStatus();
  TP_RETURN_IF_ERROR(storage.MakeDirectories(run.Path(kTrashFolder)));
  const absl::Status status = storage.Rename(path, run.Path(kTrashFolder, RandomId()));
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

}  // namespace tiepoint::folder
