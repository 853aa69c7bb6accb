#ifndef TIEPOINT_CLI_SELECTION_H_
#define TIEPOINT_CLI_SELECTION_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace tiepoint {

// Which tensors `show`, `diff` and `stats` print, and how.
struct Selection {
  // Whether NAME or PART/NAME matches one of `patterns` as in a shell, or there are none.
  bool Includes(const std::string& part, const std::string& name) const;
  // The name of the row that stands for this tensor. When folding, repeated layers share one, as
  // does an optimizer's state of one kind.
  std::string RowOf(std::string_view part, const std::string& name) const;

  std::vector<std::string> patterns;
  bool folds = false;
};

// Notes which patterns have matched a tensor, since any of them may be mistyped.
class Matches {
 public:
  explicit Matches(const Selection& selection)
      : selection_(selection), unmatched_(selection.patterns) {}

  bool Includes(const std::string& part, const std::string& name);
  // Fails with `code` if a pattern has matched nothing.
  absl::Status Check(absl::StatusCode code, std::string_view option = "--only") const;

 private:
  const Selection& selection_;
  std::vector<std::string> unmatched_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLI_SELECTION_H_
