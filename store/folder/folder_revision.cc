// How the files of a checkpoint in a folder are changed where they lie.
//
// The reviser enters the checkpoint's folder once, and checks the manifest that it finds there. So
// an overwrite of the name cannot lead it into the successor. Each new file is written and synced
// in staging, under a lease, and then renamed into that folder. Clearing the staging therefore
// fences a reviser that has lost its lease, as it does a save.

#include <algorithm>
#include <memory>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "store/folder/folder_commit.h"
#include "store/format/manifest.h"
#include "store/names.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {
namespace {

constexpr int64_t kWindow = 4 << 20;

class FolderRevision : public Revision {
 public:
  FolderRevision(const Catalogue& run, std::string staging, EnteredFolder& folder,
                 uint32_t withheld)
      : run_(run), staging_(std::move(staging)), folder_(folder), withheld_(withheld) {}

  absl::Status Put(const std::string& path, int64_t size, FillBytes fill) override {
    const std::string staged = JoinPath(staging_, absl::StrCat(++files_));
    TP_ASSIGN_OR_RETURN(const auto file, run_.storage().Create(staged, size));
    TP_RETURN_IF_ERROR(run_.storage().Withhold(staged, withheld_));
    TP_ASSIGN_OR_RETURN(const Mapping buffer, Mapping::Create(kWindow));
    for (int64_t at = 0; at < size; at += kWindow) {
      const std::span<std::byte> window = buffer.bytes().first(std::min(kWindow, size - at));
      TP_RETURN_IF_ERROR(fill(window));
      TP_RETURN_IF_ERROR(file->WriteAt(at, window));
    }
    TP_RETURN_IF_ERROR(file->Finish());
    TP_RETURN_IF_ERROR(folder_.MoveIn(staged, path, withheld_));
    return folder_.SyncDirectory(path == kManifestFile ? "" : kStatePart);
  }

  absl::Status Remove(const std::set<std::string>& paths) override {
    // A reviser that was killed may have replaced the manifest and not synced it.
    TP_RETURN_IF_ERROR(folder_.SyncDirectory(""));
    TP_RETURN_IF_ERROR(run_.storage().MakeDirectories(run_.Path(kTrashFolder)));
    for (const std::string& path : paths) {
      const absl::Status moved = folder_.MoveOut(path, run_.Path(kTrashFolder, RandomId()));
      if (!absl::IsNotFound(moved)) TP_RETURN_IF_ERROR(moved);
    }
    return folder_.SyncDirectory(kStatePart);
  }

 private:
  const Catalogue& run_;
  const std::string staging_;
  EnteredFolder& folder_;
  const uint32_t withheld_;
  int files_ = 0;
};

}  // namespace

absl::Status FolderCommit::Revise(const Catalogue& run, const Listed& checkpoint,
                                  absl::FunctionRef<absl::Status(Revision&)> change) const {
  Storage& storage = run.storage();
  TP_RETURN_IF_ERROR(ClearDead(run));
  for (const std::string_view folder : {kLeaseFolder, kStagingFolder})
    TP_RETURN_IF_ERROR(storage.MakeDirectories(run.Path(folder)));
  const std::string id = RandomId();
  TP_ASSIGN_OR_RETURN(const auto lease, storage.TakeLease(run.Path(kLeaseFolder, id)));

  TP_ASSIGN_OR_RETURN(const auto entered, storage.Enter(checkpoint.folder));
  TP_ASSIGN_OR_RETURN(const auto file, entered->Open(kManifestFile));
  TP_ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadManifest(*file));
  if (manifest.id() != checkpoint.manifest().id()) return ReplacedError(checkpoint.summary.name());
  // Nobody may read a new file who could not read all that it is made from.
  uint32_t withheld = 0;
  for (const v1::StoredFile& one : manifest.files()) {
    if (!one.path().starts_with("state/")) continue;
    TP_ASSIGN_OR_RETURN(const FileStatus status,
                        storage.Stat(JoinPath(checkpoint.folder, one.path())));
    withheld |= status.withheld;
  }

  const std::string staging = run.Path(kStagingFolder, id);
  TP_RETURN_IF_ERROR(storage.MakeDirectory(staging));
  FolderRevision revision(run, staging, *entered, withheld);
  absl::Status status = storage.Withhold(staging, 077);
  if (status.ok()) status = change(revision);
  // The next save clears what is left.
  storage.Remove(staging).IgnoreError();
  return status;
}

}  // namespace tiepoint
