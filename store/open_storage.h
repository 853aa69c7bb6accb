#ifndef TIEPOINT_STORE_OPEN_STORAGE_H_
#define TIEPOINT_STORE_OPEN_STORAGE_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "store/folder/rooted_path.h"
#include "store/storage.h"

namespace tiepoint {

inline constexpr std::string_view kS3Scheme = "s3://";

// Puts the home folder in place of a leading ~ or ~USER. Release 1 took those for plain names, so a
// run that it made in such a folder is left as it is.
std::string ExpandHome(std::string_view path);

// `root` is s3://BUCKET[/PREFIX] or a folder. Neither is looked at yet.
absl::StatusOr<std::shared_ptr<Storage>> OpenStorage(std::string_view root,
                                                     Links links = Links::kFollow);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_OPEN_STORAGE_H_
