#ifndef TIEPOINT_STORE_CATALOGUE_AMEND_H_
#define TIEPOINT_STORE_CATALOGUE_AMEND_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "store/catalogue/catalogue.h"

namespace tiepoint {

// Makes a checkpoint in a folder whole again after its attached files have been edited or removed.
// It is atomic, and keeps the name, the sequence number and the pin. Returns those files' paths.
//
// kFailedPrecondition, and nothing changes, if any other file is not as it was saved.
absl::StatusOr<std::vector<std::string>> Amend(const Catalogue& run, std::string_view name);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_AMEND_H_
