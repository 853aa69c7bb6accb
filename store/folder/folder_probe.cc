#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/folder/folder_commit.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace folder {
namespace {

absl::Status TryRenaming(Storage& storage, const std::string& from, const std::string& to) {
  TP_RETURN_IF_ERROR(storage.MakeDirectory(from));
  // A mounted bucket without folders can rename an empty one.
  TP_RETURN_IF_ERROR(storage.Mark(JoinPath(from, "file")));
  return InContext(
      "a save commits by renaming a folder, which this file system refuses (for a mounted bucket, "
      "give s3://BUCKET/PREFIX as the target)",
      storage.Rename(from, to));
}

}  // namespace

}  // namespace folder

absl::Status FolderCommit::CheckFit(const Catalogue& run) const {
  if (run.known_fit()) return absl::OkStatus();
  Storage& storage = run.storage();
  TP_ASSIGN_OR_RETURN(const FileStatus top, storage.Stat(run.Path(kPrivateFolder)));
  if (top.kind == FileStatus::Kind::kLink) {
    return WithKind(absl::FailedPreconditionError(absl::StrCat(
                        Quote(storage.Locate(run.Path(kPrivateFolder))),
                        " is a symbolic link, and each run needs its own; remove the link")),
                    ErrorKind::kStorage);
  }
  TP_RETURN_IF_ERROR(storage.MakeDirectories(run.Path(kProbeFolder)));
  const std::string from = run.Path(kProbeFolder, RandomId());
  const std::string to = run.Path(kProbeFolder, RandomId());
  const absl::Status status = folder::TryRenaming(storage, from, to);
  storage.Remove(status.ok() ? to : from).IgnoreError();
  run.known_fit() = status.ok();
  return status;
}

}  // namespace tiepoint
