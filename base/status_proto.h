#ifndef TIEPOINT_BASE_STATUS_PROTO_H_
#define TIEPOINT_BASE_STATUS_PROTO_H_

#include "absl/status/status.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

// These keep the code, the kind and the message, which is shortened if it is very long.
v1::Status ToProto(const absl::Status& status);
absl::Status FromProto(const v1::Status& status);

}  // namespace tiepoint

#endif  // TIEPOINT_BASE_STATUS_PROTO_H_
