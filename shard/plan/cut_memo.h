#ifndef TIEPOINT_SHARD_PLAN_CUT_MEMO_H_
#define TIEPOINT_SHARD_PLAN_CUT_MEMO_H_

#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "shard/geometry/fragment.h"
#include "shard/plan/assembly.h"
#include "shard/plan/declaration.h"

namespace tiepoint {

// Remembers what its assemblies last made of one part. The few hundred tensors of a mixture of
// experts are cut into tens of thousands, and in the same way at every step. It keeps no tensor's
// memory, which may differ each time. One thread at a time may use it.
class CutMemo {
 public:
  using Assemblies = std::vector<std::shared_ptr<const Assembly>>;
  using Cut = absl::FunctionRef<absl::Status(Declaration&)>;

  // Appends to `out` the layout and the fragments that `cut` gives to an empty Declaration. `uncut`
  // declares the same part as if its tensors did not have these assemblies.
  absl::Status Append(const Declaration& uncut, Assemblies assemblies, Cut cut, Declaration& out);

  size_t fragment_count() const { return fragments_.size(); }

 private:
  // All that the cutting depends on.
  struct Key {
    struct Source {
      Runs runs;
      bool is_indirect;
      size_t first_in_same_memory;

      friend bool operator==(const Source&, const Source&) = default;
    };

    std::string layout;
    std::vector<std::pair<std::string, std::string>> parameters;
    Assemblies assemblies;
    std::vector<Source> sources;

    friend bool operator==(const Key&, const Key&) = default;
  };

  Key key_;
  std::string layout_;
  // The cut fragments without their memory, each with the position of the uncut one that has it.
  std::vector<std::pair<Fragment, size_t>> fragments_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_PLAN_CUT_MEMO_H_
