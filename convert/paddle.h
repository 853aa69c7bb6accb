#ifndef TIEPOINT_CONVERT_PADDLE_H_
#define TIEPOINT_CONVERT_PADDLE_H_

#include <string_view>

namespace tiepoint {

// PaddleNLP's Unified Checkpoint has three sets of files: the model's, and these two. The
// optimizer's tensors are named PARAMETER/SLOT. All pass through NumPy, so BF16 is labelled U16.
inline constexpr std::string_view kPaddleOptimizerStem = "optimizer";
inline constexpr std::string_view kPaddleMasterStem = "master_weights";
inline constexpr std::string_view kPaddleAdapterStem = "peft_model";

// Where the Python package keeps optimizer state in the plain values: under this key, by part, then
// by parameter. An entry has "options", "state" by slot, and perhaps "master".
inline constexpr char kOptimizerKey[] = "tiepoint.optimizer";
// On state that is sharded as its parameter is.
inline constexpr char kLikeParameterTag[] = "like parameter";

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_PADDLE_H_
