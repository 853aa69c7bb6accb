#ifndef TIEPOINT_BASE_RETRY_SCOPE_H_
#define TIEPOINT_BASE_RETRY_SCOPE_H_

#include <functional>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace tiepoint {

// How long a request that a store has turned away for now is repeated. One storage serves jobs with
// different timeouts, so this belongs to the calling thread and not to the storage.
struct RetryLimit {
  // From a request's first try.
  absl::Duration timeout = absl::Minutes(1);
  // The caller no longer wants the result, so a request is not tried again.
  std::function<bool()> given_up = [] { return false; };
  // Is told how each try has ended. It is OK for any answer that is final.
  std::function<void(const absl::Status&)> on_try = [](const absl::Status&) {};
};

// Sets the limit of this thread while it exists. ParallelFor passes it on to its workers, so the
// limit's functions must be fit for any thread.
class RetryScope {
 public:
  explicit RetryScope(RetryLimit limit);
  RetryScope(const RetryScope&) = delete;
  RetryScope& operator=(const RetryScope&) = delete;
  ~RetryScope();

  // Of the innermost scope, or the default.
  static const RetryLimit& Current();

 private:
  const RetryLimit limit_;
  const RetryLimit* const outer_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_BASE_RETRY_SCOPE_H_
