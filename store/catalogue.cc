#include "store/catalogue.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "shard/status_macros.h"
#include "shard/status_proto.h"
#include "shard/text.h"
#include "store/manifest.h"
#include "store/names.h"

namespace tiepoint {
namespace {

bool IsValidName(std::string_view name) { return CheckName("", name).ok(); }

absl::Status DamageOf(const v1::Checkpoint& summary) {
  return InContext(absl::StrCat("checkpoint ", Quote(summary.path())), FromProto(summary.damage()));
}

}  // namespace

absl::StatusOr<std::vector<Listed>> Catalogue::List() const {
  std::set<std::string> names;
  for (const std::string& directory : {Path(""), Path(kReplacedFolder)}) {
    TP_ASSIGN_OR_RETURN(const std::vector<std::string> entries, storage_->List(directory));
    names.insert(entries.begin(), entries.end());
  }
  std::vector<Listed> checkpoints;
  for (const std::string& name : names) {
    if (!IsValidName(name)) continue;
    absl::StatusOr<std::optional<Listed>> found = FindNamed(name);
    // A folder that we may not enter, and that no save of ours could have made.
    if (name == "lost+found" && !found.ok()) continue;
    TP_ASSIGN_OR_RETURN(std::optional<Listed> checkpoint, std::move(found));
    if (checkpoint) checkpoints.push_back(*std::move(checkpoint));
  }
  std::ranges::stable_sort(
      checkpoints, {}, [](const Listed& listed) { return listed.summary.manifest().sequence(); });
  return checkpoints;
}

absl::StatusOr<std::optional<Listed>> Catalogue::Find(std::string_view name) const {
  if (name != kLatest) {
    TP_RETURN_IF_ERROR(CheckName("checkpoint", name));
    return FindNamed(name);
  }
  TP_ASSIGN_OR_RETURN(std::vector<Listed> checkpoints, List());
  if (checkpoints.empty()) return std::nullopt;
  if (checkpoints.front().summary.has_damage()) {
    return InContext("cannot tell which checkpoint is the latest; name one, or remove this one",
                     DamageOf(checkpoints.front().summary));
  }
  return std::move(checkpoints.back());
}

absl::StatusOr<Listed> Catalogue::Get(std::string_view name) const {
  TP_ASSIGN_OR_RETURN(std::optional<Listed> checkpoint, Find(name));
  if (checkpoint) return *std::move(checkpoint);
  return absl::NotFoundError(absl::StrCat("there is no checkpoint ",
                                          name == kLatest ? "" : Quote(name) + " ", "in ",
                                          Quote(storage_->Locate(run_))));
}

absl::StatusOr<Listed> Catalogue::GetReadable(std::string_view name) const {
  TP_ASSIGN_OR_RETURN(Listed checkpoint, Get(name));
  TP_RETURN_IF_ERROR(DamageOf(checkpoint.summary));
  return checkpoint;
}

absl::StatusOr<std::optional<Listed>> Catalogue::FindNamed(std::string_view name) const {
  // An overwrite that cannot exchange folders moves the old one aside for a moment, and a crash
  // leaves it there. The third look catches an overwrite that ended between the first two.
  for (const std::string& folder : {Path(name), Path(kReplacedFolder, name), Path(name)}) {
    TP_ASSIGN_OR_RETURN(std::optional<Listed> checkpoint, Examine(name, folder));
    if (checkpoint) return checkpoint;
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<Listed>> Catalogue::Examine(std::string_view name,
                                                         std::string folder) const {
  // The table first: a commit between the two looks then cannot pass for a lost manifest.
  TP_ASSIGN_OR_RETURN(const bool has_table, storage_->Exists(JoinPath(folder, kTableFile)));
  const auto file = storage_->Open(JoinPath(folder, kManifestFile), Caching::kCached);
  absl::StatusOr<v1::Manifest> manifest = file.ok() ? ReadManifest(**file) : file.status();
  if (absl::IsNotFound(manifest.status())) {
    TP_ASSIGN_OR_RETURN(const bool still_has_table, storage_->Exists(JoinPath(folder, kTableFile)));
    if (!has_table || !still_has_table) return std::nullopt;
    manifest = absl::DataLossError(absl::StrCat(kManifestFile, " is missing"));
  }
  Listed checkpoint{std::move(folder)};
  v1::Checkpoint& summary = checkpoint.summary;
  summary.set_name(name);
  summary.set_path(storage_->Locate(checkpoint.folder));
  TP_ASSIGN_OR_RETURN(const bool pinned, storage_->Exists(Path(kPinFolder, name)));
  summary.set_pinned(pinned);
  if (manifest.ok()) {
    *summary.mutable_manifest() = *std::move(manifest);
  } else {
    *summary.mutable_damage() = ToProto(manifest.status());
  }
  return checkpoint;
}

// Pinning writes the pin and then looks for the checkpoint; unlisting moves the checkpoint and then
// looks for the pin. So when the two race, one of them notices, without a lock.
absl::Status Catalogue::SetPinned(std::string_view name, bool pinned) const {
  TP_ASSIGN_OR_RETURN(const Listed checkpoint, Get(name));
  if (checkpoint.summary.pinned() == pinned) return absl::OkStatus();
  const std::string pin = Path(kPinFolder, checkpoint.summary.name());
  TP_RETURN_IF_ERROR(storage_->MakeDirectories(Path(kPinFolder)));
  const absl::Status changed = pinned ? WriteFile(*storage_, pin, "") : storage_->Remove(pin);
  if (!absl::IsAlreadyExists(changed)) TP_RETURN_IF_ERROR(changed);
  TP_RETURN_IF_ERROR(storage_->SyncDirectory(Path(kPinFolder)));
  return Get(checkpoint.summary.name()).status();
}

absl::Status Catalogue::Unlist(const Listed& checkpoint) const {
  const std::string& name = checkpoint.summary.name();
  if (checkpoint.summary.pinned()) return PinnedError(name);
  // What an interrupted overwrite left aside would otherwise come back in its place.
  if (const std::string aside = Path(kReplacedFolder, name); aside != checkpoint.folder) {
    TP_RETURN_IF_ERROR(Discard(aside));
  }
  // Under a lease in the staging folder, nobody empties it while it may yet have to go back.
  const std::string id = RandomId();
  const std::string held = Path(kStagingFolder, id);
  TP_RETURN_IF_ERROR(storage_->MakeDirectories(Path(kLeaseFolder)));
  TP_RETURN_IF_ERROR(storage_->MakeDirectories(Path(kStagingFolder)));
  TP_ASSIGN_OR_RETURN(const auto lease, storage_->TakeLease(Path(kLeaseFolder, id)));
  TP_RETURN_IF_ERROR(storage_->Rename(checkpoint.folder, held));

  const absl::Status may_go = [&]() -> absl::Status {
    TP_ASSIGN_OR_RETURN(const std::optional<Listed> moved, Examine(name, held));
    if (moved && moved->summary.pinned()) return PinnedError(name);
    if (!moved || moved->summary.manifest().id() != checkpoint.summary.manifest().id()) {
      return absl::AbortedError(
          absl::StrCat("checkpoint ", Quote(name), " has just been replaced"));
    }
    // No file may go before the name has gone for good, or a power cut could list half of it.
    return storage_->SyncDirectory(Path(""));
  }();
  if (may_go.ok()) return Discard(held);
  TP_RETURN_IF_ERROR(storage_->Rename(held, checkpoint.folder));
  TP_RETURN_IF_ERROR(storage_->SyncDirectory(Path("")));
  return may_go;
}

absl::Status Catalogue::Delete(std::string_view name) const {
  TP_ASSIGN_OR_RETURN(const Listed checkpoint, Get(name));
  TP_RETURN_IF_ERROR(Unlist(checkpoint));
  return EmptyTrash();
}

absl::Status Catalogue::Prune(int keep_last) const {
  TP_ASSIGN_OR_RETURN(std::vector<Listed> checkpoints, List());
  std::erase_if(checkpoints, [](const Listed& listed) { return listed.summary.has_damage(); });
  absl::Status status;
  for (int i = 0; i < std::ssize(checkpoints) - keep_last; ++i) {
    if (!checkpoints[i].summary.pinned()) status.Update(Unlist(checkpoints[i]));
  }
  return status;
}

absl::Status Catalogue::Discard(std::string_view folder) const {
  TP_RETURN_IF_ERROR(storage_->MakeDirectories(Path(kTrashFolder)));
  const absl::Status status = storage_->Rename(folder, Path(kTrashFolder, RandomId()));
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

absl::Status Catalogue::EmptyTrash() const {
  TP_ASSIGN_OR_RETURN(const std::vector<std::string> names, storage_->List(Path(kTrashFolder)));
  absl::Status status;
  for (const std::string& name : names) status.Update(storage_->Remove(Path(kTrashFolder, name)));
  return status;
}

absl::StatusOr<std::vector<std::string>> ListRuns(const std::shared_ptr<Storage>& storage) {
  TP_ASSIGN_OR_RETURN(std::vector<std::string> names, storage->List(""));
  std::erase_if(names, [&](const std::string& name) {
    if (!IsValidName(name)) return true;
    if (storage->Exists(JoinPath(name, kPrivateFolder)).value_or(false)) return false;
    // A run that was put together by copying checkpoints has no private folder yet.
    const auto checkpoints = Catalogue(storage, name).List();
    return !checkpoints.ok() || checkpoints->empty();
  });
  return names;
}

absl::Status PinnedError(std::string_view name) {
  return absl::FailedPreconditionError(
      absl::StrCat("checkpoint ", Quote(name), " is pinned; unpin it first"));
}

}  // namespace tiepoint
