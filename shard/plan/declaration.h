#ifndef TIEPOINT_SHARD_PLAN_DECLARATION_H_
#define TIEPOINT_SHARD_PLAN_DECLARATION_H_

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "shard/geometry/fragment.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {

// One rank's share of a save, ready to be sent. The fragments point into the state's memory.
struct Declaration {
  // Checks all that one rank can check alone.
  static absl::StatusOr<Declaration> Of(const State& state);
  // Of attached files alone, each a vector of bytes that is named by its path.
  static absl::StatusOr<Declaration> OfFiles(const StateDict& files);

  std::string layout;               // a serialised v1::Layout
  size_t tensor_layout_size = 0;    // the rest of it is that of the attached files
  std::string values;               // a serialised v1::Value
  std::vector<Fragment> fragments;  // as the layout numbers them
  // The part and the name in memory of each parameter, and of each tensor of an optimizer.
  std::vector<std::pair<std::string, std::string>> parameters;
};

// The state's StateDicts by the names of their parts. Refuses a further model with the name of
// another part.
absl::StatusOr<std::vector<std::pair<std::string_view, const StateDict*>>> PartsOf(
    const State& state);

// One StateDict, checked and reduced.
struct ReducedDict {
  static absl::StatusOr<ReducedDict> Of(std::string_view part, const StateDict& dict);

  struct Entry {
    Fragments fragments;
    // The position of the first tensor that is the identical view; its own if there is none.
    int first_view = 0;
  };
  std::vector<Entry> entries;  // one for each of the dict's tensors
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_PLAN_DECLARATION_H_
