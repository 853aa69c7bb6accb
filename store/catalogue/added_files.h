#ifndef TIEPOINT_STORE_CATALOGUE_ADDED_FILES_H_
#define TIEPOINT_STORE_CATALOGUE_ADDED_FILES_H_

#include "absl/status/statusor.h"
#include "store/catalogue/listed.h"
#include "store/storage.h"
#include "tiepoint/v1/reader.pb.h"

namespace tiepoint {

// What a copy or an export must know beyond the manifest: the files that users have put into a
// checkpoint, and who may read each file. kResourceExhausted beyond 10,000 added entries.
absl::StatusOr<v1::ListFilesResponse> ListFiles(Storage& storage, const Listed& checkpoint);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_ADDED_FILES_H_
