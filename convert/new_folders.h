#ifndef TIEPOINT_CONVERT_NEW_FOLDERS_H_
#define TIEPOINT_CONVERT_NEW_FOLDERS_H_

#include <filesystem>
#include <string_view>
#include <vector>

namespace tiepoint {

// The folders that a command is about to make, so that it can leave none behind if it fails.
class NewFolders {
 public:
  // `folder` and its parents, as far as they are absent now.
  static NewFolders UpTo(const std::filesystem::path& folder);
  // Those that a first save into `target` makes. There are none unless it is a folder's path.
  static NewFolders OfRun(std::string_view target);

  // A folder that holds anything stays, and so does all that a link has come to stand for.
  void RemoveIfEmpty() const;

 private:
  std::vector<std::filesystem::path> folders_;  // each before its parent
  bool is_run_ = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_NEW_FOLDERS_H_
