#include "examples/demo_model.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstdint>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/geometry/geometry.h"
#include "store/folder/folder_storage.h"
#include "store/format/safetensors.h"
#include "store/names.h"

namespace tiepoint::demo {
namespace {

absl::Status MapWeights(const std::string& path, const ReadableFile& file, Model& model) {
  const absl::StatusOr<SafetensorsHeader> header = ReadSafetensorsHeader(file);
  if (!header.ok()) return InContext(Quote(path), header.status());
  const Descriptor fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  void* bytes = mmap(nullptr, file.size(), PROT_READ, MAP_PRIVATE, fd.get(), 0);
  if (bytes == MAP_FAILED) return StorageError(errno, "map", path);
  model.memory.emplace_back(bytes, [size = file.size()](void* start) { munmap(start, size); });
  for (const SafetensorsEntry& entry : header->entries) {
    model.weights.push_back(
        {entry.name, entry.dtype, entry.shape,
         static_cast<const std::byte*>(bytes) + header->data_offset + entry.bytes.begin});
  }
  return absl::OkStatus();
}

bool IsWorthAttaching(const std::string& name) {
  if (name.starts_with('.') || name == kManifestFile || name.ends_with(".index.json")) return false;
  return name.ends_with(".json") || name.ends_with(".txt") || name.ends_with(".model");
}

}  // namespace

Model Model::Small() {
  Model model;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): all processes must agree.
  const auto add = [&](std::string name, DType dtype, Shape shape) {
    // Floats of a modest size, whose halves are finite as BF16 too.
    const auto words =
        std::make_shared<std::vector<uint32_t>>((Volume(shape) * BitWidth(dtype) / 32) + 1);
    for (uint32_t& word : *words) word = (random() & 0x807f807f) | 0x3c003c00;
    model.weights.push_back({std::move(name), dtype, std::move(shape),
                             reinterpret_cast<const std::byte*>(words->data())});
    model.memory.push_back(words);
  };
  add("embed.weight", DType::kBF16, {8191, 320});
  for (const char* layer : {"layers.0.", "layers.1."}) {
    add(absl::StrCat(layer, "qkv.weight"), DType::kBF16, {960, 320});
    add(absl::StrCat(layer, "up.weight"), DType::kBF16, {1280, 320});
    add(absl::StrCat(layer, "down.weight"), DType::kF32, {320, 1280});
    add(absl::StrCat(layer, "norm.weight"), DType::kF32, {320});
  }
  add("logit_scale", DType::kF32, {});
  model.files["config.json"] = "{\"hidden_size\": 320, \"num_hidden_layers\": 2}\n";
  return model;
}

absl::StatusOr<Model> Model::FromFolder(const std::string& folder) {
  TP_ASSIGN_OR_RETURN(const auto storage, OpenFolderStorage(folder));
  TP_ASSIGN_OR_RETURN(const auto names, storage->List(""));
  Model model;
  for (const std::string& name : names) {
    const bool is_weights = LooksLikeTensorFile("model", name) && name.ends_with(".safetensors");
    if (!is_weights && !IsWorthAttaching(name)) continue;
    TP_ASSIGN_OR_RETURN(const auto file, storage->Open(name, Caching::kCached));
    if (is_weights) {
      TP_RETURN_IF_ERROR(MapWeights(storage->Locate(name), *file, model));
    } else {
      TP_ASSIGN_OR_RETURN(model.files[name], ReadAll(*file, int64_t{1} << 30));
    }
  }
  if (model.weights.empty()) {
    return absl::NotFoundError(
        absl::StrCat("there is no model.safetensors, whole or in shards, in ", Quote(folder)));
  }
  return model;
}

}  // namespace tiepoint::demo
