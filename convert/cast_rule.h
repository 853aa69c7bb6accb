#ifndef TIEPOINT_CONVERT_CAST_RULE_H_
#define TIEPOINT_CONVERT_CAST_RULE_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "store/format/name_table.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/shard/dtype.h"

namespace tiepoint {

// The one rule for what a cast of a whole model makes of each tensor:
//
// - Integers, floats below 16 bits, and the scales of quantized tensors stay as they are.
// - What the model's class keeps in float32 becomes float32, where the cast is to 16 bits.
// - All else gets the new dtype.

// For each part whose class somebody has asked: the tensors that need float32 in this cast, by the
// names that the checkpoint offers. They count beside those that the save has recorded.
using Float32Names = std::map<std::string, std::vector<std::string>>;

// The dtype for each name that `view` has in `part`. `view` is `checkpoint`, perhaps under other
// assemblies. Nothing if the part's config names a class, and nobody has said what that needs.
absl::StatusOr<std::optional<std::map<std::string, DType>>> PlanCast(const Checkpoint& checkpoint,
                                                                     const Checkpoint& view,
                                                                     const std::string& part,
                                                                     DType dtype,
                                                                     const Float32Names& asked);

// Those of a model's tensors that a cast may change. Only their names, dtypes and shapes count.
std::vector<std::string> CastableNames(const NameTable& tensors);

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_CAST_RULE_H_
