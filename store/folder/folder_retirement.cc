// How a checkpoint that has been pruned or overwritten is taken apart, so that no file of anybody
// else's goes with it.
//
// 1. Rename it to retiring/LEASE/NAME, and sync. From there it never becomes a checkpoint again.
// 2. If it has a successor, move what its manifest does not list into that.
// 3. Move each file that is still as the save wrote it into the trash, and the manifest last.
// 4. Give whatever is left its old place: the whole folder if the name is free, and otherwise entry
//    by entry. What would clash with the successor's files gets another name.
//
// No folder is removed unless it is empty, and any step can be repeated. Whoever finds such a
// folder without a live lease takes up at step 2.

#include <algorithm>
#include <optional>
#include <ranges>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "google/protobuf/util/time_util.h"
#include "store/catalogue/own_files.h"
#include "store/folder/folder_commit.h"
#include "store/format/manifest.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint::folder {
namespace {

using Kind = FileStatus::Kind;

// Loaders start from a single file or an index, and would take an old one for the new model.
bool WouldShadow(std::string_view name, const std::vector<std::string>& neighbours) {
  std::string_view stem = absl::StripSuffix(name, ".index.json");
  if (!absl::ConsumeSuffix(&stem, ".safetensors")) return false;
  return std::ranges::binary_search(neighbours, TensorFileName(stem, 1, 1)) ||
         std::ranges::binary_search(neighbours, IndexFileName(stem));
}

class Retirement {
 public:
  Retirement(const Catalogue& run, std::string name, std::string held)
      : run_(run),
        storage_(run.storage()),
        name_(std::move(name)),
        held_(std::move(held)),
        home_(run.Path(name_)) {}

  absl::Status Run() {
    TP_ASSIGN_OR_RETURN(const FileStatus top, storage_.Stat(held_));
    if (top.kind == Kind::kAbsent) return absl::OkStatus();
    if (top.kind != Kind::kFolder) return MoveAside(held_, run_.Path(""), name_);

    TP_ASSIGN_OR_RETURN(const FileStatus last, storage_.Stat(JoinPath(held_, kManifestFile)));
    v1::Manifest manifest;
    if (last.kind == Kind::kFile) {
      const auto file = storage_.Open(JoinPath(held_, kManifestFile), Caching::kCached);
      absl::StatusOr<v1::Manifest> read = file.ok() ? ReadManifest(**file) : file.status();
      if (KindOf(read.status()) == ErrorKind::kStorage) return read.status();
      if (read.ok()) manifest = *std::move(read);
    }
    TP_ASSIGN_OR_RETURN(const FileStatus successor, storage_.Stat(home_));
    bool all_moved = true;
    if (successor.kind == Kind::kFolder) {
      OwnPaths spared(manifest);
      spared.files.emplace(kManifestFile);
      // What cannot be moved must not keep the large files on the disk. Step 4 reports it.
      all_moved = MoveBack("", &spared).ok();
      TP_RETURN_IF_ERROR(DiscardTakenOver(manifest));
    }
    TP_ASSIGN_OR_RETURN(OwnFiles own, OwnFiles::Find(storage_, held_, manifest));
    if (successor.kind == Kind::kAbsent) WarnOfChangedFiles(run_, name_, own);
    TP_RETURN_IF_ERROR(DiscardOwn(own, last.kind == Kind::kFile));
    // Keep the folders if a move failed, as what has left them may not be durable in its new place.
    if (!all_moved) own.folders.clear();
    return ReturnRest(own);
  }

 private:
  absl::StatusOr<bool> LiesInRealFolders(std::string_view file) const {
    for (size_t end = file.find('/'); end != std::string_view::npos;
         end = file.find('/', end + 1)) {
      TP_ASSIGN_OR_RETURN(const FileStatus parent,
                          storage_.Stat(JoinPath(held_, file.substr(0, end))));
      if (parent.kind != Kind::kFolder) return false;
    }
    return true;
  }

  // An amended checkpoint has the same files: the tensors' by hard links, and copies of the edited.
  absl::Status DiscardTakenOver(const v1::Manifest& manifest) const {
    const std::optional<Listed> successor = run_.Examine(name_, home_).value_or(std::nullopt);
    if (!successor || !successor->Is(manifest.id())) return absl::OkStatus();
    TP_RETURN_IF_ERROR(storage_.MakeDirectories(run_.Path(kTrashFolder)));
    for (const v1::StoredFile& file : successor->summary.manifest().files()) {
      TP_ASSIGN_OR_RETURN(const bool is_inside, LiesInRealFolders(file.path()));
      if (!is_inside) continue;
      const std::string path = JoinPath(held_, file.path());
      TP_ASSIGN_OR_RETURN(const FileStatus theirs, storage_.Stat(path));
      TP_ASSIGN_OR_RETURN(const FileStatus ours, storage_.Stat(JoinPath(home_, file.path())));
      if (theirs.kind != Kind::kFile || ours.kind != Kind::kFile || theirs.size != ours.size)
        continue;
      const auto is_copy = [&](const std::string& one) {
        return HasChecksum(storage_, one, ChecksumOf(file)).value_or(false);
      };
      if ((theirs.inode != 0 && theirs.inode == ours.inode) ||
          (is_copy(path) && is_copy(JoinPath(home_, file.path())))) {
        TP_RETURN_IF_ERROR(Discard(run_, path));
      }
    }
    return absl::OkStatus();
  }

  absl::Status DiscardOwn(const OwnFiles& own, bool has_manifest) const {
    TP_RETURN_IF_ERROR(storage_.MakeDirectories(run_.Path(kTrashFolder)));
    for (const std::string& file : own.intact)
      TP_RETURN_IF_ERROR(Discard(run_, JoinPath(held_, file)));
    // Sync before the manifest goes. Files that outlived it would pass for somebody else's.
    TP_RETURN_IF_ERROR(storage_.SyncDirectory(run_.Path(kTrashFolder)));
    return has_manifest ? Discard(run_, JoinPath(held_, kManifestFile)) : absl::OkStatus();
  }

  absl::Status ReturnRest(const OwnFiles& own) const {
    bool gone = false;
    for (const std::string& folder : std::views::reverse(own.folders)) {
      TP_ASSIGN_OR_RETURN(gone, storage_.RemoveIfEmpty(JoinPath(held_, folder)));
    }
    if (gone) return absl::OkStatus();
    // A power cut must not bring the manifest back under the name.
    TP_RETURN_IF_ERROR(storage_.SyncDirectory(run_.Path(kTrashFolder)));
    TP_ASSIGN_OR_RETURN(const FileStatus successor, storage_.Stat(home_));
    if (successor.kind == Kind::kAbsent) {
      TP_ASSIGN_OR_RETURN(const bool busy, storage_.Exists(run_.Path(kReplacedFolder, name_)));
      if (busy) return absl::AbortedError("another overwrite of it is under way");
      // Otherwise no save could have this name again.
      TP_RETURN_IF_ERROR(storage_.MakeDirectories(run_.Path(kLeftoverFolder)));
      storage_.Mark(run_.Path(kLeftoverFolder, name_)).IgnoreError();
      TP_RETURN_IF_ERROR(storage_.SyncDirectory(run_.Path(kLeftoverFolder)));
      TP_RETURN_IF_ERROR(storage_.Rename(held_, home_));
      return storage_.SyncDirectory(run_.Path(""));
    }
    if (successor.kind != Kind::kFolder) return MoveAside(held_, run_.Path(""), name_);
    const absl::Status moved = MoveBack("", nullptr);
    // Another user's folder that we may not write to cannot be given another parent.
    return absl::IsPermissionDenied(moved) ? MoveAside(held_, run_.Path(""), name_) : moved;
  }

  // A copy brings its source's added files along, so the copy that it overwrites may have the same.
  bool AreEqualFiles(const std::string& a, const FileStatus& first, const std::string& b,
                     const FileStatus& second) const {
    const std::optional<Listed> successor =
        first.kind == Kind::kFile && second.kind == Kind::kFile && first.size == second.size
            ? run_.Examine(name_, home_).value_or(std::nullopt)
            : std::nullopt;
    if (!successor || !successor->manifest().has_copy()) return false;
    const absl::StatusOr<uint64_t> checksum = ChecksumOfFile(storage_, a);
    return checksum.ok() && HasChecksum(storage_, b, *checksum).value_or(false);
  }

  // Moves the entries of one folder, except the `spared`, into the same folder of the successor.
  absl::Status MoveBack(const std::string& folder, const OwnPaths* spared,
                        uint32_t opened_up = 0) const {
    const std::string from = JoinPath(held_, folder);
    const std::string to = JoinPath(home_, folder);
    TP_ASSIGN_OR_RETURN(std::vector<std::string> entries, storage_.List(from));
    TP_ASSIGN_OR_RETURN(const std::vector<std::string> taken, storage_.List(to));
    TP_ASSIGN_OR_RETURN(const FileStatus old_folder, storage_.Stat(from));
    TP_ASSIGN_OR_RETURN(const FileStatus new_folder, storage_.Stat(to));
    opened_up |= old_folder.withheld & ~new_folder.withheld;
    // Backwards, so that NAME.replaced has its place before NAME needs one.
    std::ranges::reverse(entries);
    absl::Status status;
    for (const std::string& entry : entries) {
      const std::string path = JoinPath(folder, entry);
      if (spared != nullptr && spared->files.contains(path)) continue;
      TP_ASSIGN_OR_RETURN(const FileStatus theirs, storage_.Stat(JoinPath(from, entry)));
      TP_ASSIGN_OR_RETURN(const FileStatus ours, storage_.Stat(JoinPath(to, entry)));
      if (theirs.kind == Kind::kFolder && ours.kind == Kind::kFolder) {
        status.Update(MoveBack(path, spared, opened_up));
      } else if (spared == nullptr || !spared->folders.contains(path)) {
        if (AreEqualFiles(JoinPath(from, entry), theirs, JoinPath(to, entry), ours)) {
          status.Update(Discard(run_, JoinPath(from, entry)));
          continue;
        }
        // A private folder may have been all that kept others out of it.
        storage_.Withhold(JoinPath(from, entry), opened_up).IgnoreError();
        absl::Status renamed = absl::AlreadyExistsError("");
        if (ours.kind == Kind::kAbsent && !WouldShadow(entry, taken))
          renamed = storage_.Rename(JoinPath(from, entry), JoinPath(to, entry));
        status.Update(absl::IsAlreadyExists(renamed) ? MoveAside(JoinPath(from, entry), to, entry)
                                                     : renamed);
      }
    }
    // Before the folder that they came from goes. An earlier try may have moved them.
    TP_RETURN_IF_ERROR(storage_.SyncDirectory(to));
    TP_RETURN_IF_ERROR(status);
    if (spared != nullptr) return absl::OkStatus();
    TP_ASSIGN_OR_RETURN(const bool gone, storage_.RemoveIfEmpty(from));
    return gone ? absl::OkStatus() : absl::AbortedError("somebody is still writing there");
  }

  // Moves `path` into `folder`, under a free name that is made from `name`.
  absl::Status MoveAside(const std::string& path, const std::string& folder,
                         const std::string& name) const {
    TP_ASSIGN_OR_RETURN(const FileStatus theirs, storage_.Stat(path));
    for (int number = 1;; ++number) {
      const std::string other = DisplacedName(name, number);
      const absl::Status renamed = storage_.Rename(path, JoinPath(folder, other));
      if (absl::IsAlreadyExists(renamed)) continue;
      TP_RETURN_IF_ERROR(renamed);
      // The time also keeps the next such warning from being taken for a repetition.
      const std::string message = absl::StrCat(
          Quote(storage_.Locate(JoinPath(folder, name))), ", last changed at ",
          absl::FormatTime("%Y-%m-%d %H:%M:%E3S UTC", theirs.changed, absl::UTCTimeZone()),
          ", was not as a save had written it and could not stay in the new checkpoint; it is now ",
          Quote(other));
      run_.Warn(message, message);
      return storage_.SyncDirectory(folder);
    }
  }

  const Catalogue& run_;
  Storage& storage_;
  const std::string name_;
  const std::string held_;
  const std::string home_;
};

}  // namespace

absl::Status BeginRetiring(const Catalogue& run, std::string_view lease, std::string_view name,
                           const std::string& path) {
  Storage& storage = run.storage();
  const std::string holder = run.Path(kRetiringFolder, lease);
  TP_RETURN_IF_ERROR(storage.MakeDirectories(holder));
  const absl::Status moved = storage.Rename(path, JoinPath(holder, name));
  if (moved.ok()) return moved;
  // Another process may have been quicker.
  TP_ASSIGN_OR_RETURN(const bool is_there, storage.Exists(path));
  return is_there ? moved : absl::OkStatus();
}

absl::Status FinishRetiring(const Catalogue& run, std::string_view lease) {
  Storage& storage = run.storage();
  const std::string holder = run.Path(kRetiringFolder, lease);
  TP_ASSIGN_OR_RETURN(const std::vector<std::string> names, storage.List(holder));
  if (!names.empty()) TP_RETURN_IF_ERROR(storage.SyncDirectory(holder));
  for (const std::string& name : names) {
    const std::string held = JoinPath(holder, name);
    absl::Status status = Retirement(run, name, held).Run();
    // Another process was at it too, or has just taken the name.
    if (absl::IsNotFound(status) || absl::IsAlreadyExists(status) || absl::IsAborted(status))
      status = Retirement(run, name, held).Run();
    TP_RETURN_IF_ERROR(
        InContext(absl::StrCat("what is left of the earlier ", Quote(name), " is in ",
                               Quote(storage.Locate(held)), " until a later save can move it"),
                  status));
  }
  return storage.RemoveIfEmpty(holder).status();
}

}  // namespace tiepoint::folder
