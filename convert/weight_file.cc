#include "convert/weight_file.h"

#include <optional>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace tiepoint {

std::optional<WeightFile> WeightFile::Of(std::string_view name) {
  WeightFile file{.is_index = absl::ConsumeSuffix(&name, ".index.json")};
  if (!name.ends_with(".safetensors") && !name.ends_with(".bin")) return std::nullopt;
  file.format = name.substr(name.rfind('.') + 1);
  name = name.substr(0, name.rfind('.'));
  const std::vector<std::string_view> words = absl::StrSplit(name, '-');
  const size_t n = words.size();
  int number = 0;
  int count = 0;
  file.is_shard = n > 3 && words[n - 2] == "of" && absl::SimpleAtoi(words[n - 3], &number) &&
                  absl::SimpleAtoi(words[n - 1], &count);
  if (file.is_shard) file.count = count;
  file.stem = file.is_shard ? name.substr(0, words[n - 3].data() - name.data() - 1) : name;
  return file;
}

std::optional<WeightFile> WeightFile::OfStock(std::string_view name) {
  std::optional<WeightFile> file = Of(name);
  if (!file) return file;
  const size_t numbers = file->is_shard ? std::string_view("-00002-of-00005").size() : 0;
  const bool is_stock = file->stem == "adapter_model" ||
                        file->stem == (file->format == "bin" ? "pytorch_model" : "model");
  return is_stock && name.find('.') == file->stem.size() + numbers ? file : std::nullopt;
}

}  // namespace tiepoint
