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
#include "shard/errors.h"
#include "shard/status_macros.h"
#include "shard/status_proto.h"
#include "shard/text.h"
#include "store/manifest.h"
#include "store/names.h"
#include "store/parallel.h"

namespace tiepoint {
namespace {

bool IsValidName(std::string_view name) { return CheckName("", name).ok(); }

absl::Status DamageOf(const v1::Checkpoint& summary) {
  return InContext(absl::StrCat("checkpoint ", Quote(summary.path())), FromProto(summary.damage()));
}

}  // namespace

absl::StatusOr<std::vector<Listed>> Catalogue::List() const {
  TP_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListNames());
  return FindAll(names);
}

absl::StatusOr<std::vector<Listed>> Catalogue::ListSteadily() const {
  // A name that proves to be no checkpoint may have just been pruned, in favour of one that came
  // too late to be seen. Other programs' files may come and go without end, hence the bound.
  constexpr int kMostLooks = 8;
  std::vector<std::string> earlier_names;
  size_t earlier_count = 0;
  for (int look = 1;; ++look) {
    TP_ASSIGN_OR_RETURN(std::vector<std::string> names, ListNames());
    TP_ASSIGN_OR_RETURN(std::vector<Listed> checkpoints, FindAll(names));
    const bool unchanged = names == earlier_names && checkpoints.size() == earlier_count;
    if (checkpoints.size() == names.size() || unchanged || look == kMostLooks) return checkpoints;
    earlier_names = std::move(names);
    earlier_count = checkpoints.size();
  }
}

absl::StatusOr<std::vector<std::string>> Catalogue::ListNames() const {
  std::set<std::string> entries;
  for (const std::string& directory : {Path(""), Path(kReplacedFolder)}) {
    TP_ASSIGN_OR_RETURN(const std::vector<std::string> listed, storage_->List(directory));
    entries.insert(listed.begin(), listed.end());
  }
  std::erase_if(entries, [](const std::string& name) { return !IsValidName(name); });
  return std::vector<std::string>(entries.begin(), entries.end());
}

absl::StatusOr<std::vector<Listed>> Catalogue::FindAll(
    const std::vector<std::string>& names) const {
  std::vector<std::optional<Listed>> found(names.size());
  // An object store answers many requests at once as quickly as one.
  const int workers = storage_->bucket() == nullptr ? 1 : 16;
  TP_RETURN_IF_ERROR(ParallelFor(names.size(), workers, [&](size_t i, int) {
    absl::StatusOr<std::optional<Listed>> result = FindNamed(names[i]);
    if (result.ok()) found[i] = std::move(*result);
    // A folder that we may not enter, and that no save of ours could have made.
    return names[i] == "lost+found" ? absl::OkStatus() : result.status();
  }));
  std::vector<Listed> checkpoints;
  for (std::optional<Listed>& checkpoint : found) {
    if (checkpoint) checkpoints.push_back(*std::move(checkpoint));
  }
  std::ranges::stable_sort(checkpoints, {}, [](const Listed& listed) {
    return std::pair(listed.summary.manifest().sequence(), listed.IsOriginal());
  });
  return checkpoints;
}

absl::StatusOr<std::optional<Listed>> Catalogue::Find(std::string_view name) const {
  if (name != kLatest) {
    TP_RETURN_IF_ERROR(CheckName("checkpoint", name));
    return FindNamed(name);
  }
  TP_ASSIGN_OR_RETURN(std::vector<Listed> checkpoints, ListSteadily());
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
  if (storage_->bucket() != nullptr) return Examine(name, Path(name));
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
  // In an object store the manifest comes last and goes first, so a table alone is no damage.
  const auto has_table = [&]() -> absl::StatusOr<bool> {
    if (storage_->bucket() != nullptr) return false;
    return storage_->Exists(JoinPath(folder, kTableFile));
  };
  // The table first: a commit between the two looks then cannot pass for a lost manifest.
  TP_ASSIGN_OR_RETURN(const bool had_table, has_table());
  const auto file = storage_->Open(JoinPath(folder, kManifestFile), Caching::kCached);
  absl::StatusOr<v1::Manifest> manifest = file.ok() ? ReadManifest(**file) : file.status();
  if (absl::IsNotFound(manifest.status())) {
    TP_ASSIGN_OR_RETURN(const bool still_has_table, has_table());
    if (!had_table || !still_has_table) return std::nullopt;
    manifest = absl::DataLossError(absl::StrCat(kManifestFile, " is missing"));
  } else if (KindOf(manifest.status()) == ErrorKind::kStorage) {
    // That says nothing of this checkpoint.
    if (storage_->bucket() != nullptr) return manifest.status();
    // A symbolic link that is not followed, say.
    TP_ASSIGN_OR_RETURN(const bool there, storage_->Exists(JoinPath(folder, kManifestFile)));
    if (!there && !had_table) return std::nullopt;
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

std::unique_ptr<Lease> Catalogue::Hold(std::string_view id) const {
  // A reader leaves no trace in a folder that nobody saves to.
  if (!storage_->Exists(Path(kPrivateFolder)).value_or(false) ||
      !storage_->MakeDirectories(Path(kReaderFolder)).ok()) {
    return nullptr;
  }
  return storage_->TakeLease(Path(kReaderFolder, FingerprintOf(id) + RandomId())).value_or(nullptr);
}

absl::StatusOr<bool> Catalogue::IsHeld(std::string_view id) const {
  TP_ASSIGN_OR_RETURN(const std::vector<std::string> leases, storage_->List(Path(kReaderFolder)));
  bool held = false;
  for (const std::string& lease : leases) {
    TP_ASSIGN_OR_RETURN(const bool live, storage_->IsLeased(Path(kReaderFolder, lease)));
    if (!live) storage_->Remove(Path(kReaderFolder, lease)).IgnoreError();
    held |= live && lease.starts_with(FingerprintOf(id));
  }
  return held;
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
