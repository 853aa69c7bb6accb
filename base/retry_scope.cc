#include "base/retry_scope.h"

#include <utility>

#include "absl/base/no_destructor.h"

namespace tiepoint {
namespace {

thread_local const RetryLimit* innermost = nullptr;

}  // namespace

RetryScope::RetryScope(RetryLimit limit)
    : limit_(std::move(limit)), outer_(std::exchange(innermost, &limit_)) {}

RetryScope::~RetryScope() { innermost = outer_; }

const RetryLimit& RetryScope::Current() {
  static const absl::NoDestructor<RetryLimit> standard;
  return innermost == nullptr ? *standard : *innermost;
}

}  // namespace tiepoint
