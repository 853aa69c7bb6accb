#ifndef TIEPOINT_SHARD_VALUE_VALUE_MERGE_H_
#define TIEPOINT_SHARD_VALUE_VALUE_MERGE_H_

#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tiepoint/v1/value.pb.h"

namespace tiepoint {

// Merges the ranks' plain values, each a serialised v1::Value that is None or a dict, in time
// linear in their size. A mismatch error names the path and two ranks that disagree. A layout
// error names a reference to a tensor for which `has_tensor` is false.
absl::StatusOr<v1::Value> MergeValues(std::span<const std::string_view> values_by_rank,
                                      absl::FunctionRef<bool(std::string_view)> has_tensor);

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_VALUE_VALUE_MERGE_H_
