#ifndef TIEPOINT_CLIENT_LOAD_MATCH_H_
#define TIEPOINT_CLIENT_LOAD_MATCH_H_

#include <deque>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/load/tensor_source.h"
#include "shard/plan/declaration.h"
#include "shard/plan/load_plan.h"
#include "tiepoint/client/info.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {

// One rank's destination, held against a checkpoint. Making it changes nothing.
struct Match {
  // A layout error for another shape or dtype, or for memory that cannot be written. A mismatch
  // error if the destination ties what the checkpoint holds as different values. Where the
  // saving ranks' copies differed, it wants those of `as_rank`.
  static absl::StatusOr<Match> Of(const TensorSource& stored, const State& destination,
                                  int as_rank = 0);

  Match() = default;
  Match(Match&&) noexcept = default;
  Match& operator=(Match&&) = default;

  // A layout error that lists `missing`, if there are any.
  absl::Status RefuseMissing(const TensorSource& stored) const;
  absl::Status ZeroPadding() const;

  std::vector<Want> wants;
  std::vector<const View*> padding;
  std::vector<TensorName> missing;
  std::vector<TieGroup> split_ties;
  std::vector<bool> wanted;                // by table entry; set for a tie's kept name only
  std::set<std::string> parts_given;       // those in which the destination has a tensor
  std::deque<ReducedDict> dicts;           // what `wants` and `padding` point into
  std::deque<std::vector<Fragment>> cuts;  // the fragments cut for assemblies and ranks' copies
};

// "tensor 'a', tensor 'b' and 5 more"
std::string FormatTensorNames(const std::vector<TensorName>& names);

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_LOAD_MATCH_H_
