#include "store/open_storage.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/folder/folder_storage.h"
#include "store/names.h"
#include "store/s3/object_storage.h"
#include "store/s3/s3_bucket.h"

namespace tiepoint {

std::string ExpandHome(std::string_view path) {
  std::error_code ignored;
  if (!path.starts_with('~') || std::filesystem::exists(JoinPath(path, kPrivateFolder), ignored))
    return std::string(path);
  const std::string user(path.substr(1, path.find('/') - 1));
  const std::string_view rest = path.substr(user.size() + 1);
  const char* home = std::getenv("HOME");
  if (user.empty() && home != nullptr && *home != '\0') return absl::StrCat(home, rest);
  passwd entry{};
  passwd* found = nullptr;
  std::string buffer(16 << 10, '\0');
  if (user.empty()) {
    getpwuid_r(getuid(), &entry, buffer.data(), buffer.size(), &found);
  } else {
    getpwnam_r(user.c_str(), &entry, buffer.data(), buffer.size(), &found);
  }
  return found == nullptr ? std::string(path) : absl::StrCat(found->pw_dir, rest);
}

absl::StatusOr<std::shared_ptr<Storage>> OpenStorage(std::string_view root, Links links) {
  if (root.starts_with(kS3Scheme)) {
    TP_ASSIGN_OR_RETURN(auto bucket, OpenS3Bucket(root.substr(kS3Scheme.size())));
    return MakeObjectStorage(std::move(bucket));
  }
  // A path library turns "s3://" into "s3:/", which must not become a local folder either.
  if (absl::StrContains(root, "://") || root.starts_with("s3:/")) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quote(root), " is neither a folder nor of the form s3://BUCKET/PREFIX"));
  }
  return OpenFolderStorage(ExpandHome(root), links);
}

}  // namespace tiepoint
