#ifndef TIEPOINT_TESTS_SUPPORT_FAULTY_STORAGE_H_
#define TIEPOINT_TESTS_SUPPORT_FAULTY_STORAGE_H_

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "store/storage.h"

namespace tiepoint::testing {

// Is told each call that changes storage, such as "write" or "rename", and its path, before it is
// made. A failure takes the call's place, except that a write gets half way. It may be called from
// several threads.
using StorageHook = std::function<absl::Status(std::string_view call, std::string_view path)>;

// By default a commit makes its calls one by one, so that a test can count on their order.
std::shared_ptr<Storage> WithHook(std::shared_ptr<Storage> storage, StorageHook hook,
                                  int requests_at_once = 1);

// Is told the same calls, and also "open", and the "release" of a lease. It can only delay them.
using StorageObserver = std::function<void(std::string_view call, std::string_view path)>;

std::shared_ptr<Storage> WithObserver(std::shared_ptr<Storage> storage, StorageObserver observer);

}  // namespace tiepoint::testing

#endif  // TIEPOINT_TESTS_SUPPORT_FAULTY_STORAGE_H_
