#include "rpc/status.h"

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {

grpc::Status ToGrpc(const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  // The message and the details both travel as headers, of which a stock client takes 8 KiB.
  v1::Status details = ToProto(status);
  details.set_message(status.message().substr(0, 3000));
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, 1000)), details.SerializeAsString()};
}

absl::Status FromGrpc(const grpc::Status& status, std::string_view peer) {
  if (status.ok()) return absl::OkStatus();
  if (v1::Status details; details.ParseFromString(status.error_details()) && details.code() != 0) {
    return FromProto(details);
  }
  if (status.error_code() == grpc::RESOURCE_EXHAUSTED ||
      status.error_code() == grpc::UNIMPLEMENTED) {
    return {static_cast<absl::StatusCode>(status.error_code()),
            absl::StrCat(peer, " refused the call: ", Printable(status.error_message()))};
  }
  const bool timed_out = status.error_code() == grpc::DEADLINE_EXCEEDED;
  return {timed_out ? absl::StatusCode::kDeadlineExceeded : absl::StatusCode::kUnavailable,
          absl::StrCat(timed_out ? "no answer from " : "cannot reach ", peer, ": ",
                       Printable(status.error_message()))};
}

bool IsConnectionLost(const absl::Status& status) {
  return absl::IsUnavailable(status) && KindOf(status) == ErrorKind::kNone;
}

}  // namespace tiepoint
