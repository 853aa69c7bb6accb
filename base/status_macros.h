#ifndef TIEPOINT_BASE_STATUS_MACROS_H_
#define TIEPOINT_BASE_STATUS_MACROS_H_

#include <string_view>
#include <utility>

#include "absl/status/status.h"

#define TP_RETURN_IF_ERROR(expression)                            \
  do {                                                            \
    if (absl::Status tp_status = (expression); !tp_status.ok()) { \
      return tp_status;                                           \
    }                                                             \
  } while (false)

// TP_ASSIGN_OR_RETURN(auto file, Open(path));
#define TP_ASSIGN_OR_RETURN(target, expression) \
  TP_ASSIGN_OR_RETURN_VIA(TP_CONCAT(tp_result_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations.
#define TP_ASSIGN_OR_RETURN_VIA(result, target, expression) \
  auto result = (expression);                               \
  if (!result.ok()) return std::move(result).status();      \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define TP_CONCAT(a, b) TP_CONCAT_EXPANDED(a, b)
#define TP_CONCAT_EXPANDED(a, b) a##b

namespace tiepoint {

// Returns `status` with "CONTEXT: " before its message, and the same code and kind.
absl::Status InContext(std::string_view context, const absl::Status& status);

}  // namespace tiepoint

#endif  // TIEPOINT_BASE_STATUS_MACROS_H_
