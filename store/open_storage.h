#ifndef TIEPOINT_STORE_OPEN_STORAGE_H_
#define TIEPOINT_STORE_OPEN_STORAGE_H_

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "store/folder_place.h"
#include "store/storage.h"

namespace tiepoint {

inline constexpr std::string_view kS3Scheme = "s3://";

// `root` is s3://BUCKET[/PREFIX] or a folder. Neither is looked at yet.
absl::StatusOr<std::shared_ptr<Storage>> OpenStorage(std::string_view root,
                                                     Links links = Links::kFollow);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_OPEN_STORAGE_H_
