#include "base/status_proto.h"

#include <cstddef>

#include "tiepoint/shard/errors.h"

namespace tiepoint {

v1::Status ToProto(const absl::Status& status) {
  constexpr size_t kLongest = 16 << 10;
  v1::Status message;
  message.set_code(status.raw_code());
  message.set_message(status.message().substr(0, kLongest));
  message.set_kind(static_cast<v1::Status::Kind>(KindOf(status)));
  return message;
}

absl::Status FromProto(const v1::Status& status) {
  return WithKind(absl::Status(static_cast<absl::StatusCode>(status.code()), status.message()),
                  static_cast<ErrorKind>(status.kind()));
}

}  // namespace tiepoint
