#ifndef TIEPOINT_SHARD_ERRORS_H_
#define TIEPOINT_SHARD_ERRORS_H_

#include <string_view>

#include "absl/status/status.h"

namespace tiepoint {

// Failures are absl::Status values with canonical codes:
//
//   kInvalidArgument    a bad name, option or description of memory
//   kNotFound           no such checkpoint or run
//   kAlreadyExists      the name is taken
//   kDataLoss           stored or transferred bytes are damaged
//   kDeadlineExceeded   ranks are missing, or nothing moved for the timeout
//   kAborted            another rank died or was interrupted
//   kCancelled          this rank was interrupted
//   kUnavailable        the daemon cannot be reached
//   kUnauthenticated    the token is missing or wrong
//   kResourceExhausted  a stated limit was passed
//
// Four causes have no code of their own, and carry an ErrorKind beside the nearest one. The kind
// takes precedence: a storage error with the code kNotFound is not a missing checkpoint.
enum class ErrorKind {
  kNone = 0,
  kLayout = 1,          // kInvalidArgument: names, shapes, dtypes or regions do not fit together
  kMismatch = 2,        // kFailedPrecondition: what must be equal across ranks or ties is not
  kStorage = 3,         // the code of the system call's error
  kOutcomeUnknown = 4,  // kUnknown: the save may or may not have been committed
};

ErrorKind KindOf(const absl::Status& status);

// Returns `status`, which must be a failure, marked with `kind`.
absl::Status WithKind(absl::Status status, ErrorKind kind);

absl::Status LayoutError(std::string_view message);
absl::Status MismatchError(std::string_view message);
absl::Status OutcomeUnknownError(std::string_view message);

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_ERRORS_H_
