#include "store/catalogue/catalogue.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "store/catalogue/line.h"
#include "store/format/manifest.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {

Catalogue Catalogue::WithEvents(EventSink sink) const {
  Catalogue copy = *this;
  copy.log_ = std::move(sink);
  return copy;
}

void Catalogue::Log(const std::string& message) const {
  if (log_) log_(message);
}

Catalogue Catalogue::WithWarnings(WarningSink sink) const {
  Catalogue copy = *this;
  copy.warn_ = std::move(sink);
  return copy;
}

void Catalogue::Warn(std::string_view topic, const std::string& message) const {
  if (warn_) return warn_(topic, message);
  LOG(WARNING) << message;
}

absl::Status Catalogue::CheckIsRun() const {
  // What cannot be read here fails elsewhere, with a better message.
  const auto has = [&](std::string_view file) {
    return storage_->Stat(Path(file)).value_or(FileStatus()).kind != FileStatus::Kind::kAbsent;
  };
  // Release 1 let a job save inside a checkpoint, and those saves must stay in reach.
  if (!has(kManifestFile) || !has(kTableFile) || has(kClaimFolder)) return absl::OkStatus();
  return NotARunError(storage_->Locate(run_));
}

absl::StatusOr<std::optional<Listed>> Catalogue::FindStored(std::string_view stored_name) const {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", stored_name));
  TP_ASSIGN_OR_RETURN(std::optional<Listed> checkpoint, ReadNamed(stored_name));
  return WithFlags(std::move(checkpoint));
}

absl::StatusOr<std::optional<Listed>> Catalogue::Find(std::string_view name) const {
  if (name == kLatest) return FindLatest(/*with_state=*/false);
  TP_ASSIGN_OR_RETURN(std::optional<Listed> stored, FindStored(name));
  TP_ASSIGN_OR_RETURN(const FileStatus alias, storage_->Stat(Path(kAliasFolder, name)));
  if (alias.kind == FileStatus::Kind::kAbsent &&
      (stored ? !DependsOnOthers(*stored) : NumberIn(name) == 0))
    return stored;
  TP_ASSIGN_OR_RETURN(const Scanned scanned, Scan());
  for (const auto& one : scanned.checkpoints) {
    if (one->summary.name() == name) return *one;
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<Listed>> Catalogue::Find(const v1::Reference& wanted,
                                                      bool with_state) const {
  if (wanted.name() == kLatest) return FindLatest(with_state);
  TP_ASSIGN_OR_RETURN(std::optional<Listed> named, Find(wanted.name()));
  if (wanted.id().empty() || (named && (named->Is(wanted.id()) || named->summary.has_damage())))
    return named;
  // The wanted commit may have given its name up to a later save, so look for it by its id.
  TP_ASSIGN_OR_RETURN(const Scanned scanned, Scan());
  for (const auto& one : scanned.checkpoints) {
    const bool is_renamed = one->manifest().id() == wanted.id() || one->IsRescueOf(wanted.id())
                                ? one->HasSavedName() || one->IsStoredAs(wanted.name())
                                : one->IsStoredAs(wanted.name());
    if (is_renamed && one->Is(wanted.id())) return *one;
  }
  return std::nullopt;
}

absl::StatusOr<Listed> Catalogue::Get(const v1::Reference& wanted, bool with_state) const {
  TP_ASSIGN_OR_RETURN(std::optional<Listed> checkpoint, Find(wanted, with_state));
  if (checkpoint) return *std::move(checkpoint);
  TP_RETURN_IF_ERROR(CheckIsRun());
  const std::string run = Quote(storage_->Locate(run_));
  if (wanted.name() != kLatest) {
    return absl::NotFoundError(absl::StrCat(
        "there is no checkpoint ", Quote(wanted.name()), " in ", run,
        wanted.id().empty() ? "" : " that is this very commit: it has been deleted or replaced"));
  }
  const bool has_any = !shared_->cache.Last(absl::InfiniteDuration()).value_or(Listing()).empty();
  return absl::NotFoundError(absl::StrCat(
      "there is no checkpoint in ", run,
      has_any ? " that a job could resume from; name one, or accept one with `tiepoint rollback`"
              : ""));
}

absl::StatusOr<Listed> Catalogue::GetReadable(const v1::Reference& wanted, bool with_state) const {
  TP_ASSIGN_OR_RETURN(Listed checkpoint, Get(wanted, with_state));
  TP_RETURN_IF_ERROR(DamageOf(checkpoint.summary));
  return checkpoint;
}

absl::StatusOr<std::optional<Listed>> Catalogue::Examine(std::string_view name,
                                                         std::string folder) const {
  TP_ASSIGN_OR_RETURN(std::optional<Listed> checkpoint, ReadFolder(name, std::move(folder)));
  return WithFlags(std::move(checkpoint));
}

absl::StatusOr<std::optional<Listed>> Catalogue::WithFlags(std::optional<Listed> checkpoint) const {
  if (!checkpoint) return checkpoint;
  v1::Checkpoint& summary = checkpoint->summary;
  TP_ASSIGN_OR_RETURN(const FileStatus pin,
                      storage_->Stat(Path(kPinFolder, summary.stored_name())));
  summary.set_pinned(pin.kind != FileStatus::Kind::kAbsent);
  TP_ASSIGN_OR_RETURN(const Lineage lineage, Lineage::Read(*storage_, run_));
  Listing alone = {std::make_shared<Listed>(*std::move(checkpoint))};
  return *Arrange(alone, lineage).front();
}

absl::StatusOr<std::optional<Listed>> Catalogue::ReadNamed(std::string_view name) const {
  if (!storage_->traits().is_file_system) return ReadFolder(name, Path(name));
  // An overwrite that cannot exchange folders moves the old one aside for a moment, and a crash
  // leaves it there. The third look catches an overwrite that ended between the first two.
  for (const std::string& folder : {Path(name), Path(kReplacedFolder, name), Path(name)}) {
    TP_ASSIGN_OR_RETURN(std::optional<Listed> checkpoint, ReadFolder(name, folder));
    if (checkpoint) return checkpoint;
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<Listed>> Catalogue::ReadFolder(std::string_view name,
                                                            std::string folder) const {
  const bool has_objects = !storage_->traits().is_file_system;
  FileStatus top;
  if (!has_objects) {
    TP_ASSIGN_OR_RETURN(top, storage_->Stat(folder));
    if (top.kind != FileStatus::Kind::kFolder && top.kind != FileStatus::Kind::kLink)
      return std::nullopt;
  }
  // In an object store the manifest comes last and goes first, so a table alone is no damage. Nor
  // is one behind a link, which pruning leaves.
  const auto has_table = [&]() -> absl::StatusOr<bool> {
    if (has_objects) return false;
    TP_ASSIGN_OR_RETURN(const FileStatus state, storage_->Stat(JoinPath(folder, kStatePart)));
    if (state.kind != FileStatus::Kind::kFolder) return false;
    TP_ASSIGN_OR_RETURN(const FileStatus table, storage_->Stat(JoinPath(folder, kTableFile)));
    return table.kind == FileStatus::Kind::kFile;
  };
  const std::string manifest_path = JoinPath(folder, kManifestFile);
  absl::StatusOr<FileStatus> entry = FileStatus();
  if (!has_objects) entry = storage_->Stat(manifest_path);
  const bool had_manifest = entry.ok() && entry->kind == FileStatus::Kind::kFile;
  // Before the open: a commit between the two looks then cannot pass for a lost manifest.
  const bool was_checkpoint = had_manifest || has_table().value_or(false);
  const auto file = storage_->Open(manifest_path, Caching::kCached);
  absl::StatusOr<v1::Manifest> manifest = file.ok() ? ReadManifest(**file) : file.status();
  if (absl::IsNotFound(manifest.status())) {
    const absl::StatusOr<bool> still_has_table = has_table();
    if (!absl::IsPermissionDenied(still_has_table.status()))
      TP_RETURN_IF_ERROR(still_has_table.status());
    if (!was_checkpoint || !still_has_table.value_or(false)) return std::nullopt;
    // An overwrite may have moved the folder aside just then.
    TP_ASSIGN_OR_RETURN(const FileStatus now, storage_->Stat(folder));
    if (now.inode != top.inode || now.changed != top.changed) return std::nullopt;
    manifest = absl::DataLossError(absl::StrCat(kManifestFile, " is missing"));
  } else if (KindOf(manifest.status()) == ErrorKind::kStorage) {
    // In an object store, a failed request says nothing of this checkpoint.
    if (has_objects) return manifest.status();
    // A symbolic link that is not followed, say.
    TP_ASSIGN_OR_RETURN(const bool there, storage_->Exists(manifest_path));
    if (!there && !was_checkpoint) return std::nullopt;
  }
  Listed checkpoint{std::move(folder)};
  v1::Checkpoint& summary = checkpoint.summary;
  summary.set_name(name);
  summary.set_stored_name(name);
  summary.set_path(storage_->Locate(checkpoint.folder));
  if (!has_objects) {
    if (!had_manifest) entry = storage_->Stat(manifest_path);
    TP_RETURN_IF_ERROR(entry.status());
    checkpoint.linked =
        top.kind == FileStatus::Kind::kLink || entry->kind == FileStatus::Kind::kLink;
  }
  if (manifest.ok()) {
    *summary.mutable_manifest() = *std::move(manifest);
  } else {
    *summary.mutable_damage() = ToProto(manifest.status());
  }
  return checkpoint;
}

absl::StatusOr<std::vector<std::string>> ListRuns(const std::shared_ptr<Storage>& storage) {
  TP_ASSIGN_OR_RETURN(std::vector<std::string> names, storage->List(""));
  std::erase_if(names, [&](const std::string& name) {
    if (!CheckName("", name).ok()) return true;
    if (storage->Exists(JoinPath(name, kPrivateFolder)).value_or(false)) return false;
    // A run that was put together by copying checkpoints has no private folder yet.
    const auto scanned = Catalogue(storage, name).Scan();
    return !scanned.ok() || scanned->checkpoints.empty();
  });
  return names;
}

absl::Status DamageOf(const v1::Checkpoint& summary) {
  return InContext(absl::StrCat("checkpoint ", Quote(summary.path())), FromProto(summary.damage()));
}

absl::Status NotARunError(std::string_view path) {
  const size_t slash = path.rfind('/');
  return absl::InvalidArgumentError(absl::StrCat(
      Quote(path), " is a checkpoint, not a run; give ", Quote(path.substr(0, slash)),
      " as the target, and ", Quote(path.substr(slash + 1)), " as the checkpoint's name"));
}

absl::Status ReplacedError(std::string_view name) {
  return absl::AbortedError(
      absl::StrCat("checkpoint ", Quote(name), " has just been deleted or replaced"));
}

absl::Status PinnedError(std::string_view name) {
  return absl::FailedPreconditionError(
      absl::StrCat("checkpoint ", Quote(name), " is pinned; unpin it first"));
}

}  // namespace tiepoint
