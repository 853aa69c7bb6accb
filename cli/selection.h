#ifndef TIEPOINT_CLI_SELECTION_H_
#define TIEPOINT_CLI_SELECTION_H_

#include <string>
#include <string_view>
#include <vector>

namespace tiepoint {

// Which tensors `show` and `diff` print, and how.
struct Selection {
  // Whether NAME or PART/NAME matches one of `patterns` as in a shell, or there are none.
  bool Includes(const std::string& part, const std::string& name) const;
  // The name of the row that stands for this tensor. When folding, repeated layers share one, as
  // does an optimizer's state of one kind.
  std::string RowOf(std::string_view part, const std::string& name) const;

  std::vector<std::string> patterns;
  bool folds = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLI_SELECTION_H_
