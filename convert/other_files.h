#ifndef TIEPOINT_CONVERT_OTHER_FILES_H_
#define TIEPOINT_CONVERT_OTHER_FILES_H_

#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tiepoint {

// The one rule for what an import does with a folder's files besides the weights that it reads.

using FileNames = std::set<std::string, std::less<>>;

absl::StatusOr<FileNames> ListFolder(const std::filesystem::path& folder);

// Why an import does not look into this subfolder, or nothing. `inside` is its path in the source.
std::string WhyNotEntered(const std::filesystem::path& folder, const std::string& inside);

struct OtherFiles {
  // `read` has the paths within `folder` of the weights and indexes that the import reads.
  static absl::StatusOr<OtherFiles> Of(const std::filesystem::path& folder, const FileNames& read);

  // Configs, tokenizers and the like: their paths here, by their paths in a checkpoint.
  std::map<std::string, std::string> attachments;
  // A line for the user on each of the rest, with the cause. What Git, the hub's client and
  // desktops keep for themselves gets none.
  std::vector<std::string> left_out;
};

// Refuses a link to nowhere and a Git LFS pointer.
absl::StatusOr<std::string> ReadAttachment(const std::filesystem::path& path);

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_OTHER_FILES_H_
