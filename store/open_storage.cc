#include "store/open_storage.h"

#include <memory>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "shard/status_macros.h"
#include "shard/text.h"
#include "store/folder_storage.h"
#include "store/object_storage.h"
#include "store/s3_bucket.h"

namespace tiepoint {

absl::StatusOr<std::shared_ptr<Storage>> OpenStorage(std::string_view root, Links links) {
  if (root.starts_with(kS3Scheme)) {
    TP_ASSIGN_OR_RETURN(auto bucket, OpenS3Bucket(root.substr(kS3Scheme.size())));
    return MakeObjectStorage(std::move(bucket));
  }
  // The second is what a path library makes of a URL.
  if (absl::StrContains(root, "://") || root.starts_with("s3:/")) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quote(root), " is neither a folder nor of the form s3://BUCKET/PREFIX"));
  }
  return OpenFolderStorage(root, links);
}

}  // namespace tiepoint
