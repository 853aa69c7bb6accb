#ifndef TIEPOINT_STORE_FORMAT_MODEL_STATE_H_
#define TIEPOINT_STORE_FORMAT_MODEL_STATE_H_

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "shard/value/stored_values.h"
#include "tiepoint/v1/value.pb.h"

namespace tiepoint {

// Not all of the state part and the plain values is training state. The Python package also keeps
// there what a model's own files have no place for, such as a module's extra state. A strip and an
// average keep that, and this says which it is.

// Such tensors begin so, followed by the part, or "#model", and the name in the model.
inline constexpr std::string_view kModelTensorPrefix = "model/";
// So do the tensors within modules' extra state.
inline constexpr std::string_view kModuleStatePrefix = "module_state/";

// False for optimizer state and `extra`.
bool BelongsToModel(std::string_view part, std::string_view name);

// How many bytes of a save's plain values do not belong to the models.
int64_t SizeOfTrainingValues(const v1::Value& values);

// The plain values that belong to the models, in their stored form. None if there are no such.
absl::StatusOr<v1::Value> ModelValuesOf(const StoredValues& values);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FORMAT_MODEL_STATE_H_
