#include "store/catalogue/added_files.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/catalogue/own_files.h"
#include "store/names.h"

namespace tiepoint {
namespace {

using Kind = FileStatus::Kind;

// Their names must fit into one message.
constexpr int kMostAdded = 10'000;

class Walk {
 public:
  Walk(Storage& storage, const Listed& checkpoint)
      : storage_(storage), checkpoint_(checkpoint), own_(checkpoint.manifest()) {
    own_.files.emplace(kManifestFile);
  }

  absl::Status Enter(const std::string& folder) {
    const auto names = storage_.List(JoinPath(checkpoint_.folder, folder));
    if (!own_.folders.contains(folder) &&
        (absl::IsPermissionDenied(names.status()) || (names.ok() && IsRunOrCheckpoint(*names)))) {
      found.add_left_out(folder);
      return absl::OkStatus();
    }
    TP_RETURN_IF_ERROR(names.status());
    // This follows a link, as a copy does.
    TP_ASSIGN_OR_RETURN(
        const FileStatus status,
        storage_.Stat(JoinPath(JoinPath(checkpoint_.folder, folder), has_folders_ ? "." : "")));
    Note(folder, status);
    for (const std::string& name : *names) TP_RETURN_IF_ERROR(Visit(JoinPath(folder, name)));
    return absl::OkStatus();
  }

  v1::ListFilesResponse found;

 private:
  static bool IsRunOrCheckpoint(const std::vector<std::string>& names) {
    return std::ranges::binary_search(names, kPrivateFolder) ||
           std::ranges::binary_search(names, kManifestFile);
  }

  void Note(const std::string& path, const FileStatus& status) {
    if (status.withheld != 0) (*found.mutable_withheld())[path] = status.withheld;
  }

  absl::Status Visit(const std::string& path) {
    if (own_.folders.contains(path)) return Enter(path);
    const bool is_own = own_.files.contains(path);
    if (is_own && !has_folders_) return absl::OkStatus();
    const std::string full = JoinPath(checkpoint_.folder, path);
    TP_ASSIGN_OR_RETURN(const FileStatus status, storage_.Stat(full));
    if (!is_own && ++added_ > kMostAdded) {
      return absl::ResourceExhaustedError(absl::StrCat(Quote(checkpoint_.summary.path()),
                                                       " has more added files than the limit of ",
                                                       kMostAdded, "; move them out of it"));
    }
    const bool is_fit = CheckFilePath(path).ok();
    // An object store has no entry for a folder.
    if (!is_own && is_fit && status.kind == (has_folders_ ? Kind::kFolder : Kind::kAbsent))
      return Enter(path);
    if (is_fit) Note(path, status);
    if (is_own) return absl::OkStatus();
    // Leave out what cannot be opened, such as a refused link, which may lead to a private file.
    if (!is_fit || status.kind != Kind::kFile || !storage_.Open(full, Caching::kCached).ok()) {
      found.add_left_out(path);
      return absl::OkStatus();
    }
    v1::ListFilesResponse::File& file = *found.add_added();
    file.set_path(path);
    file.set_size(status.size);
    return absl::OkStatus();
  }

  Storage& storage_;
  const Listed& checkpoint_;
  const bool has_folders_ = storage_.traits().is_file_system;
  OwnPaths own_;
  int added_ = 0;
};

}  // namespace

absl::StatusOr<v1::ListFilesResponse> ListFiles(Storage& storage, const Listed& checkpoint) {
  Walk walk(storage, checkpoint);
  TP_RETURN_IF_ERROR(walk.Enter(""));
  return std::move(walk.found);
}

}  // namespace tiepoint
