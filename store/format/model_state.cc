#include "store/format/model_state.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "shard/value/value_codec.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {
namespace {

// By the names of tensors in the state part.
constexpr std::string_view kTraitsKey = "tiepoint.tensor_traits";
// The last two say where a framework's own state dict had the model.
constexpr auto kModelKeys = std::to_array<std::string_view>(
    {"tiepoint.module_state", kTraitsKey, "tiepoint.model_key", "tiepoint.wrapped_names"});

v1::Value OnlyOfModels(v1::Value traits) {
  v1::Value kept;
  kept.set_kind(v1::Value::KIND_DICT);
  for (int i = 0; i < std::min(traits.keys_size(), traits.items_size()); ++i) {
    if (!BelongsToModel(kStatePart, traits.keys(i).text())) continue;
    *kept.add_keys() = traits.keys(i);
    *kept.add_items() = std::move(*traits.mutable_items(i));
  }
  return kept;
}

}  // namespace

bool BelongsToModel(std::string_view part, std::string_view name) {
  return part != kStatePart || name.starts_with(kModelTensorPrefix) ||
         name.starts_with(kModuleStatePrefix);
}

int64_t SizeOfTrainingValues(const v1::Value& values) {
  if (values.kind() != v1::Value::KIND_DICT) return static_cast<int64_t>(values.ByteSizeLong());
  size_t size = 0;
  for (int i = 0; i < std::min(values.keys_size(), values.items_size()); ++i) {
    if (std::ranges::count(kModelKeys, values.keys(i).text()) == 0)
      size += values.keys(i).ByteSizeLong() + values.items(i).ByteSizeLong();
  }
  return static_cast<int64_t>(size);
}

absl::StatusOr<v1::Value> ModelValuesOf(const StoredValues& values) {
  v1::Value root;
  for (const StoredValues::Entry& entry : values.entries()) {
    const auto* key = std::get_if<std::string>(&entry.key);
    if (key == nullptr || std::ranges::count(kModelKeys, *key) == 0) continue;
    v1::Value value;
    if (!value.ParseFromString(entry.bytes)) return absl::DataLossError("a value cannot be parsed");
    if (*key == kTraitsKey) value = OnlyOfModels(std::move(value));
    if (*key == kTraitsKey && value.items().empty()) continue;
    root.set_kind(v1::Value::KIND_DICT);
    *root.add_keys() = ValueCodec::EncodeKey(entry.key);
    *root.add_items() = std::move(value);
  }
  return root;
}

}  // namespace tiepoint
