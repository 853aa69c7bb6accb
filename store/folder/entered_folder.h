#ifndef TIEPOINT_STORE_FOLDER_ENTERED_FOLDER_H_
#define TIEPOINT_STORE_FOLDER_ENTERED_FOLDER_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "store/storage.h"

namespace tiepoint {

// Storage::Enter for a folder storage at the absolute `root`.
absl::StatusOr<std::unique_ptr<EnteredFolder>> EnterFolder(const std::string& root,
                                                           std::string_view directory);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FOLDER_ENTERED_FOLDER_H_
