#ifndef TIEPOINT_STORE_S3_OBJECT_REVISION_H_
#define TIEPOINT_STORE_S3_OBJECT_REVISION_H_

#include <memory>

#include "absl/status/statusor.h"
#include "store/catalogue/commit_protocol.h"
#include "tiepoint/v1/journal.pb.h"

namespace tiepoint::objects {

// For the owner of `claim`, which like `run` must outlive the result. The manifest is replaced only
// if it is still the one that is there now, so a reviser that was frozen cannot bring one back.
absl::StatusOr<std::unique_ptr<Revision>> BeginRevision(const Catalogue& run,
                                                        const v1::Journal& claim);

}  // namespace tiepoint::objects

#endif  // TIEPOINT_STORE_S3_OBJECT_REVISION_H_
