#include "convert/stock_folder.h"

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "convert/checkpoint_folder.h"
#include "store/folder/folder_commit.h"
#include "store/names.h"

namespace tiepoint {
namespace {

constexpr std::string_view kPruned = "pruned-";
constexpr std::string_view kReplaced = "replaced-";
constexpr size_t kIdSize = 8;

// The name that a folder had before it was set aside, or nothing.
std::string_view FormerName(std::string_view aside) {
  if (!absl::ConsumePrefix(&aside, kPruned) && !absl::ConsumePrefix(&aside, kReplaced)) return {};
  const size_t dash = aside.rfind('-');
  return dash != std::string_view::npos && aside.size() - dash == kIdSize + 1
             ? aside.substr(0, dash)
             : "";
}

}  // namespace

absl::Status SetAside(const Catalogue& run, const std::string& name) {
  const std::string aside = absl::StrCat(kPruned, name, "-", RandomId().substr(0, kIdSize));
  return run.storage().Rename(run.Path(name), run.Path(aside));
}

absl::StatusOr<std::vector<std::string>> FindSetAside(const Catalogue& run,
                                                      const std::string& prefix) {
  Storage& storage = run.storage();
  TP_ASSIGN_OR_RETURN(const std::vector<std::string> entries, storage.List(run.Path("")));
  std::vector<std::string> due;
  for (const std::string& entry : entries) {
    if (!IsPrefixAndNumber(prefix, FormerName(entry))) continue;
    const std::string home = run.Path(FormerName(entry));
    TP_ASSIGN_OR_RETURN(const FileStatus found, storage.Stat(run.Path(entry)));
    TP_ASSIGN_OR_RETURN(const FileStatus successor, storage.Stat(home));
    if (found.kind != FileStatus::Kind::kFolder) continue;
    if (entry.starts_with(kPruned) ||
        (successor.kind == FileStatus::Kind::kFolder && !IsForeignFolder(storage.Locate(home)))) {
      due.push_back(entry);
    } else if (successor.kind == FileStatus::Kind::kAbsent) {
      TP_RETURN_IF_ERROR(storage.Rename(run.Path(entry), home));
    }
  }
  return due;
}

absl::Status Dissolve(const Catalogue& run, const std::string& aside,
                      const std::vector<std::string>& files) {
  Storage& storage = run.storage();
  // A power cut must not bring half of the files back under the old name.
  TP_RETURN_IF_ERROR(storage.SyncDirectory(run.Path("")));
  for (std::filesystem::path file : files) {
    const std::string path = run.Path(aside, file.string());
    TP_ASSIGN_OR_RETURN(const FileStatus found, storage.Stat(path));
    if (found.kind != FileStatus::Kind::kFile) continue;
    TP_RETURN_IF_ERROR(storage.Remove(path));
    for (file = file.parent_path(); file.has_filename(); file = file.parent_path()) {
      TP_RETURN_IF_ERROR(storage.RemoveIfEmpty(run.Path(aside, file.string())).status());
    }
  }
  TP_ASSIGN_OR_RETURN(const bool is_gone, storage.RemoveIfEmpty(run.Path(aside)));
  if (is_gone) return absl::OkStatus();
  const std::string holder = RandomId();
  TP_RETURN_IF_ERROR(folder::BeginRetiring(run, holder, FormerName(aside), run.Path(aside)));
  return folder::FinishRetiring(run, holder);
}

}  // namespace tiepoint
