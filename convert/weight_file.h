#ifndef TIEPOINT_CONVERT_WEIGHT_FILE_H_
#define TIEPOINT_CONVERT_WEIGHT_FILE_H_

#include <optional>
#include <string>
#include <string_view>

namespace tiepoint {

// What diffusers calls a LoRA's file.
inline constexpr std::string_view kDiffusersAdapterStem = "pytorch_lora_weights";

// The name of a file of weights in a model's folder: STEM.FORMAT, STEM-00002-of-00005.FORMAT or
// STEM.FORMAT.index.json.
struct WeightFile {
  static std::optional<WeightFile> Of(std::string_view name);
  // Only for a name that transformers or PEFT gives to a model's weights.
  static std::optional<WeightFile> OfStock(std::string_view name);

  std::string stem;
  std::string format;  // "safetensors" or "bin"
  bool is_index = false;
  bool is_shard = false;
  int count = 1;  // of the shards
};

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_WEIGHT_FILE_H_
