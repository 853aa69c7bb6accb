#include "convert/export_plan.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/load/checkpoint_reader.h"
#include "convert/cast_rule.h"
#include "convert/elements.h"
#include "convert/paddle.h"
#include "convert/python_json.h"
#include "convert/weight_file.h"
#include "shard/describe.h"
#include "shard/geometry/geometry.h"
#include "store/format/safetensors.h"
#include "store/names.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {
namespace {

using Json = nlohmann::json;
using Entry = ExportPlan::Entry;

constexpr std::array kTrainingFiles = {
    "trainer_state.json", "training_args.json", "data_position.json", "training_args.bin",
    "optimizer.pt",       "scheduler.pt",       "scaler.pt",          "rng_state.pth"};

int64_t SizeOf(const Entry& entry) { return BytesOf(entry.dtype, Volume(entry.source->shape)); }

std::string_view TorchName(DType dtype) {
  if (dtype == DType::kF16) return "float16";
  if (dtype == DType::kBF16) return "bfloat16";
  return dtype == DType::kF32 ? "float32" : "float64";
}

class Planner {
 public:
  Planner(const Checkpoint& saved, const Checkpoint& published, const ExportOptions& options)
      : saved_(saved),
        checkpoint_(published),
        options_(options),
        is_paddle_(options.format == FolderFormat::kPaddle) {}

  absl::StatusOr<ExportPlan> Plan() && {
    std::map<std::string, std::vector<const TensorInfo*>> models;
    for (const TensorInfo& tensor : checkpoint_.tensors()) {
      if (tensor.part != kStatePart) models[tensor.part].push_back(&tensor);
    }
    for (const TableEntry& entry : CheckpointReader::Of(checkpoint_).stored().stored_table())
      own_files_.insert(checkpoint_.files()[entry.file].path);
    for (const auto& [part, tensors] : models) TP_RETURN_IF_ERROR(AddModel(part, tensors));
    for (const FileInfo& file : checkpoint_.files()) {
      // The one other file of ours is that of a model without tensors.
      const bool is_empty_model = file.path.ends_with(".safetensors") &&
                                  file.size == std::ssize(EncodeSafetensorsHeader({}));
      if (own_files_.contains(file.path) || is_empty_model ||
          file.path.starts_with(absl::StrCat(kStatePart, "/"))) {
        continue;
      }
      if (options_.model_only && std::ranges::count(kTrainingFiles, file.path) > 0) continue;
      plan_.copies.push_back(file.path);
    }
    if (options_.dtype) {
      for (const auto& [part, tensors] : models) TP_RETURN_IF_ERROR(ChangeConfig(part));
    }
    return std::move(plan_);
  }

 private:
  // Empty without a cast.
  absl::StatusOr<std::map<std::string, DType>> DTypesOf(const std::string& part) const {
    if (!options_.dtype) return std::map<std::string, DType>();
    TP_ASSIGN_OR_RETURN(auto dtypes,
                        PlanCast(saved_, checkpoint_, part, *options_.dtype, options_.float32));
    if (dtypes) return *std::move(dtypes);
    return absl::FailedPreconditionError(absl::StrCat(
        "the class that ", Quote(JoinPath(part, "config.json")),
        " names may need some tensors in float32, and the checkpoint does not say which. The "
        "Python package's tiepoint command asks transformers or diffusers, if they know the class. "
        "Otherwise name the tensors with --keep-float32 PATTERN, or give --keep-float32 none"));
  }

  absl::Status AddModel(const std::string& part, const std::vector<const TensorInfo*>& tensors) {
    TP_ASSIGN_OR_RETURN(const auto dtypes, DTypesOf(part));
    Metadata metadata = checkpoint_.notes(part).metadata;
    std::vector<Entry> entries;
    for (const TensorInfo* tensor : tensors) {
      if (!HasOwnBytes(checkpoint_, *tensor) && !options_.copy_aliases && !is_paddle_) continue;
      if (is_paddle_ && tensor->dtype == DType::kU16) {
        return absl::FailedPreconditionError(absl::StrCat(
            DescribeTensor(part, tensor->name), " is U16, which PaddleNLP would read as BF16"));
      }
      entries.push_back(
          {tensor->name, tensor, dtypes.empty() ? tensor->dtype : dtypes.at(tensor->name)});
      // safetensors' save_model notes there the aliases that it has left out.
      if (tensor->name != tensor->kept_name) metadata.erase(tensor->name);
    }
    const std::string stem = StemOfTensorFile(tensors.front()->file);
    own_files_.insert(JoinPath(part, IndexFileName(stem)));
    Json index = Json::object();
    if (stem == kPaddleAdapterStem) {
      index["type"] = HasFile(JoinPath(part, "prefix_config.json")) ? "ptuning" : "lora";
    }
    AddFiles(part, stem, entries, index, metadata);
    if (is_paddle_) AddOptimizer(part, tensors);
    return absl::OkStatus();
  }

  void AddOptimizer(const std::string& part, const std::vector<const TensorInfo*>& tensors) {
    const Value* optimizers = checkpoint_.values().Find(kOptimizerKey);
    const Value* saved = optimizers == nullptr ? nullptr : optimizers->Find(part);
    if (saved == nullptr) return;
    // A tie's entry is under any one of its names, and PaddleNLP wants it under all.
    std::map<std::string, const Value*> by_kept_name;
    for (const auto& [key, entry] : saved->entries()) {
      const auto* name = std::get_if<std::string>(&key);
      const TensorInfo* parameter = name == nullptr ? nullptr : checkpoint_.Find(part, *name);
      if (parameter != nullptr) by_kept_name[parameter->kept_name] = &entry;
    }
    std::vector<Entry> state;
    std::vector<Entry> masters;
    bool has_masters = false;
    for (const TensorInfo* parameter : tensors) {
      const Value* entry = by_kept_name[parameter->kept_name];
      const TensorInfo* master = entry == nullptr ? nullptr : Referred(entry->Find("master"));
      has_masters |= master != nullptr;
      if (master == nullptr && parameter->dtype == DType::kF32) master = parameter;
      if (master != nullptr) masters.push_back({parameter->name, master, master->dtype});
      const Value* slots = entry == nullptr ? nullptr : entry->Find("state");
      if (slots == nullptr) continue;
      for (const auto& [key, value] : slots->entries()) {
        const auto* slot = std::get_if<std::string>(&key);
        const TensorInfo* tensor = Referred(&value);
        if (slot == nullptr || tensor == nullptr || !slot->ends_with("_0")) {
          plan_.remarks.emplace_back("left out the optimizer, which is not Paddle's");
          return;
        }
        state.push_back({absl::StrCat(parameter->name, "/", *slot), tensor, tensor->dtype});
      }
    }
    AddFiles(part, kPaddleOptimizerStem, state, {{"master_weights", has_masters}});
    if (has_masters) AddFiles(part, kPaddleMasterStem, masters, Json::object());
  }

  const TensorInfo* Referred(const Value* value) const {
    if (value == nullptr || value->kind() != Value::Kind::kTensor) return nullptr;
    return checkpoint_.Find(kStatePart, *value->AsString());
  }

  bool HasFile(const std::string& path) const {
    return std::ranges::count(checkpoint_.files(), path, &FileInfo::path) > 0;
  }

  void AddFiles(const std::string& part, std::string_view stem, const std::vector<Entry>& entries,
                Json index, const Metadata& metadata = {}) {
    // On one card, PaddleNLP reads only the first file. No loader shards an adapter.
    const bool may_split = !is_paddle_ && stem != "adapter_model" && stem != kDiffusersAdapterStem;
    std::vector<ExportPlan::TensorFile> files(1);
    for (const Entry& entry : entries) {
      if (may_split && !files.back().entries.empty() &&
          files.back().data_bytes + SizeOf(entry) > options_.max_file_size) {
        files.emplace_back();
      }
      files.back().entries.push_back(entry);
      files.back().data_bytes += SizeOf(entry);
    }
    index["weight_map"] = Json::object();
    const int count = static_cast<int>(files.size());
    int64_t total = 0;
    for (int i = 0; i < count; ++i) {
      const std::string name = is_paddle_ ? absl::StrFormat("%s-00001-of-00001.safetensors", stem)
                                          : TensorFileName(stem, i + 1, count);
      for (const Entry& entry : files[i].entries) index["weight_map"][entry.name] = name;
      total += files[i].data_bytes;
      files[i].path = JoinPath(part, name);
      SetHeader(files[i], metadata);
      plan_.tensor_files.push_back(std::move(files[i]));
    }
    index["metadata"]["total_size"] = total;
    if (is_paddle_ || count > 1)
      plan_.texts[JoinPath(part, IndexFileName(stem))] = index.dump(2) + "\n";
  }

  void SetHeader(ExportPlan::TensorFile& file, Metadata metadata) const {
    // Widest first, so that every element is aligned for a reader that maps the file.
    std::ranges::stable_sort(file.entries, {}, [](const Entry& e) { return -BitWidth(e.dtype); });
    std::vector<SafetensorsEntry> described;
    int64_t end = 0;
    for (const Entry& entry : file.entries) {
      const DType label = is_paddle_ && entry.dtype == DType::kBF16 ? DType::kU16 : entry.dtype;
      described.push_back({entry.name, label, entry.source->shape, {end, end + SizeOf(entry)}});
      end += SizeOf(entry);
    }
    // PaddleNLP refuses any other format.
    if (is_paddle_) metadata["format"] = "np";
    file.header = EncodeSafetensorsHeader(described, std::move(metadata));
  }

  absl::Status ChangeConfig(const std::string& part) {
    const std::string path = JoinPath(part, "config.json");
    if (!HasFile(path)) return absl::OkStatus();
    TP_ASSIGN_OR_RETURN(const std::string text, checkpoint_.ReadFile(path));
    if (std::optional<std::string> changed = SetConfigDType(text, TorchName(*options_.dtype))) {
      plan_.texts[path] = *std::move(changed);
      std::erase(plan_.copies, path);
    } else if (absl::StrContains(text, "dtype") || absl::StrContains(text, '\0')) {
      return absl::FailedPreconditionError(absl::StrCat(
          "cannot set the dtype in ", Quote(path), ", which is not a JSON object; export without ",
          "--dtype, repair that file, and import and export the folder again"));
    } else {
      plan_.remarks.push_back(
          absl::StrCat(Quote(path), " was given no dtype: it is not a JSON object"));
    }
    return absl::OkStatus();
  }

  const Checkpoint& saved_;
  const Checkpoint& checkpoint_;
  const ExportOptions& options_;
  const bool is_paddle_;
  std::set<std::string> own_files_;
  ExportPlan plan_;
};

}  // namespace

bool ExportPlan::TakesAdded(const std::string& path, const ExportOptions& options) {
  if (options.model_only && std::ranges::count(kTrainingFiles, path) > 0) return false;
  const bool clashes = std::ranges::any_of(tensor_files, [&](const TensorFile& file) {
    return file.path == path ||
           (!file.entries.empty() &&
            LooksLikeTensorFile(JoinPath(file.entries.front().source->part,
                                         StemOfTensorFile(file.entries.front().source->file)),
                                path));
  });
  if (!clashes && !texts.contains(path)) return true;
  remarks.push_back(absl::StrCat("left out ", Quote(path),
                                 ", which a loader could take for the exported weights"));
  return false;
}

absl::StatusOr<ExportPlan> ExportPlan::Of(const Checkpoint& saved, const Checkpoint& published,
                                          const ExportOptions& options) {
  return Planner(saved, published, options).Plan();
}

}  // namespace tiepoint
