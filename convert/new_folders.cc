#include "convert/new_folders.h"

#include <unistd.h>

#include <filesystem>
#include <string_view>
#include <system_error>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "client/run/target.h"
#include "store/names.h"
#include "store/open_storage.h"

namespace tiepoint {

namespace fs = std::filesystem;

NewFolders NewFolders::UpTo(const fs::path& folder) {
  NewFolders result;
  std::error_code ignored;
  for (fs::path path = fs::weakly_canonical(fs::absolute(folder, ignored), ignored);
       path.has_relative_path() &&
       fs::symlink_status(path, ignored).type() == fs::file_type::not_found;
       path = path.parent_path()) {
    if (path.has_filename()) result.folders_.push_back(path);
  }
  return result;
}

NewFolders NewFolders::OfRun(std::string_view target) {
  const absl::StatusOr<Target> parsed = Target::Parse(target);
  if (!parsed.ok() || parsed->daemon || absl::StrContains(parsed->run, "://")) return {};
  NewFolders result = UpTo(fs::path(ExpandHome(parsed->run)) / kPrivateFolder);
  result.is_run_ = true;
  return result;
}

void NewFolders::RemoveIfEmpty() const {
  for (const fs::path& folder : folders_) {
    std::error_code error;
    if (fs::canonical(folder, error) != folder) continue;
    if (is_run_ && folder == folders_.front()) {
      // No deeper: what lies in these may be the claim of a save that has begun since.
      for (fs::directory_iterator it(folder, error), end; !error && it != end;
           it.increment(error)) {
        rmdir(it->path().c_str());
      }
    }
    rmdir(folder.c_str());
  }
}

}  // namespace tiepoint
