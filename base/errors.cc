#include "tiepoint/shard/errors.h"

#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace tiepoint {
namespace {

constexpr std::string_view kKindPayload = "tiepoint.v1.Status.Kind";

absl::Cord Encode(ErrorKind kind) { return absl::Cord(absl::StrCat(static_cast<int>(kind))); }

}  // namespace

ErrorKind KindOf(const absl::Status& status) {
  const std::optional<absl::Cord> payload = status.GetPayload(kKindPayload);
  for (ErrorKind kind : {ErrorKind::kLayout, ErrorKind::kMismatch, ErrorKind::kStorage,
                         ErrorKind::kOutcomeUnknown}) {
    if (payload == Encode(kind)) return kind;
  }
  return ErrorKind::kNone;
}

absl::Status WithKind(absl::Status status, ErrorKind kind) {
  if (kind == ErrorKind::kNone) {
    status.ErasePayload(kKindPayload);
  } else {
    status.SetPayload(kKindPayload, Encode(kind));
  }
  return status;
}

absl::Status LayoutError(std::string_view message) {
  return WithKind(absl::InvalidArgumentError(message), ErrorKind::kLayout);
}

absl::Status MismatchError(std::string_view message) {
  return WithKind(absl::FailedPreconditionError(message), ErrorKind::kMismatch);
}

absl::Status OutcomeUnknownError(std::string_view message) {
  return WithKind(absl::UnknownError(message), ErrorKind::kOutcomeUnknown);
}

absl::Status InContext(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  return WithKind(absl::Status(status.code(), absl::StrCat(context, ": ", status.message())),
                  KindOf(status));
}

}  // namespace tiepoint
