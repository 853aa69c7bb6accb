#include "convert/model_folder.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "convert/foreign_files.h"
#include "convert/other_files.h"
#include "convert/paddle.h"
#include "convert/weight_file.h"
#include "shard/limits.h"
#include "store/names.h"
#include "store/storage.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kEnding = ".safetensors";
constexpr std::string_view kIndexEnding = ".safetensors.index.json";
// In the order of preference.
constexpr auto kStems =
    std::to_array<std::string_view>({"model", "adapter_model", kPaddleAdapterStem,
                                     "diffusion_pytorch_model", kDiffusersAdapterStem});

using Names = FileNames;

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

absl::StatusOr<Names> ListVisible(const fs::path& folder) {
  TP_ASSIGN_OR_RETURN(Names names, ListFolder(folder));
  std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
  return names;
}

bool IsWeightsFile(std::string_view name) {
  return name.ends_with(kEnding) || name.ends_with(kIndexEnding);
}

// Nothing if the folder holds no model, or several of which none has a usual name.
std::optional<std::string> FindStem(const Names& names) {
  Names stems;
  for (const std::string& name : names) {
    if (IsWeightsFile(name)) stems.insert(WeightFile::Of(name)->stem);
  }
  for (const std::string_view stem : kStems) {
    if (stems.contains(stem)) return std::string(stem);
  }
  return stems.size() == 1 ? std::optional(*stems.begin()) : std::nullopt;
}

// The tensors of one model, or of one of PaddleNLP's other sets of files.
struct Weights {
  std::map<std::string, TensorInfo> tensors;
  ShardIndex index;
  bool is_from_numpy = false;
  Names files;  // with the index
  Metadata metadata;
  int64_t metadata_bytes = 0;
};

// Shards are cut anew, so each gets all of it. Where they disagree, the first has the key, and a
// later one's value is kept under "KEY (FILE)".
absl::Status AddMetadata(std::string key, const std::string& value, const std::string& file,
                         Weights& weights) {
  for (auto found = weights.metadata.find(key); found != weights.metadata.end();
       found = weights.metadata.find(key)) {
    if (found->second == value) return absl::OkStatus();
    absl::StrAppend(&key, " (", Printable(file), ")");
  }
  weights.metadata_bytes += std::ssize(key) + std::ssize(value);
  weights.metadata.emplace(std::move(key), value);
  if (weights.metadata_bytes <= kMaxMetadataBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("the metadata in the header of ", Quote(file),
                                                   " takes the model's past the limit of ",
                                                   FormatBytes(kMaxMetadataBytes)));
}

absl::Status AddFile(const fs::path& folder, const std::string& file, Weights& weights) {
  TP_ASSIGN_OR_RETURN(const TensorFile read, ReadTensorFile(folder / file));
  weights.files.insert(file);
  for (const SafetensorsEntry& entry : read.header.entries) {
    const auto listed = weights.index.file_by_tensor.find(entry.name);
    if (listed != weights.index.file_by_tensor.end() && listed->second != file) continue;
    const TensorInfo tensor{.name = entry.name,
                            .dtype = entry.dtype,
                            .shape = entry.shape,
                            .kept_name = entry.name,
                            .file = folder / file,
                            .offset = read.header.data_offset + entry.bytes.begin,
                            .size = entry.bytes.size()};
    if (const auto [earlier, is_new] = weights.tensors.emplace(entry.name, tensor); !is_new) {
      return absl::DataLossError(absl::StrCat("tensor ", Quote(entry.name), " is in both ",
                                              Quote(earlier->second.file), " and ", Quote(file),
                                              ", and no index says which counts"));
    }
  }
  for (const auto& [key, value] : read.metadata) {
    // safetensors' save_model lists the names that it dropped, each with the one that it kept.
    const auto kept = weights.tensors.find(value);
    if (key == "format") {
      weights.is_from_numpy |= value == "np";
      if (value == "pt" || value == "np") continue;
    } else if (kept != weights.tensors.end() && !weights.tensors.contains(key)) {
      weights.tensors.emplace(key, kept->second).first->second.name = key;
    }
    TP_RETURN_IF_ERROR(AddMetadata(key, value, file, weights));
  }
  return absl::OkStatus();
}

absl::Status AddIndexed(const fs::path& folder, const std::string& index, Weights& weights) {
  TP_ASSIGN_OR_RETURN(weights.index, ReadShardIndex(folder / index));
  weights.files.insert(index);
  Names shards;
  for (const auto& [name, shard] : weights.index.file_by_tensor) shards.insert(shard);
  std::vector<std::string> missing;
  for (const std::string& shard : shards) {
    if (!Exists(folder / shard)) missing.push_back(Quote(shard));
  }
  if (!missing.empty()) {
    return absl::NotFoundError(absl::StrCat(
        "a shard is missing: ", Quote((folder / index).string()), " lists ", FormatList(missing)));
  }
  for (const std::string& shard : shards) TP_RETURN_IF_ERROR(AddFile(folder, shard, weights));
  for (const auto& [name, shard] : weights.index.file_by_tensor) {
    if (weights.tensors.contains(name)) continue;
    return absl::DataLossError(absl::StrCat(Quote((folder / index).string()), " lists tensor ",
                                            Quote(name), " in ", Quote(shard), ", which lacks it"));
  }
  return absl::OkStatus();
}

// As from_pretrained, which prefers a single file. PaddleNLP goes by the index alone.
absl::StatusOr<Weights> ReadWeights(const fs::path& folder, const Names& names,
                                    std::string_view stem, bool prefers_index) {
  Weights weights;
  const std::string single = absl::StrCat(stem, kEnding);
  const std::string index = absl::StrCat(stem, kIndexEnding);
  if (names.contains(index) && (prefers_index || !names.contains(single))) {
    TP_RETURN_IF_ERROR(AddIndexed(folder, index, weights));
    return weights;
  }
  std::vector<std::string> shards;
  for (const std::string& name : names) {
    const bool is_shard = name.ends_with(kEnding) && WeightFile::Of(name)->stem == stem;
    if (names.contains(single) ? name == single : is_shard) shards.push_back(name);
  }
  for (const std::string& shard : shards) {
    if (const int count = WeightFile::Of(shard)->count; count != std::ssize(shards)) {
      return absl::NotFoundError(absl::StrCat(
          "a shard is missing, or is of another save: ", Quote(folder.string()), " has ",
          shards.size(), " files like ", Quote(shard), " instead of ", count, ", and no index"));
    }
    TP_RETURN_IF_ERROR(AddFile(folder, shard, weights));
  }
  return weights;
}

// An optimizer's index may be empty, but not a model's.
absl::Status CheckIndexListsTensors(const fs::path& index, const Weights& model) {
  if (!model.index.file_by_tensor.empty()) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(
      Quote(index.string()), " has an empty weight_map, so there are no tensors to import"));
}

class FolderReader {
 public:
  FolderReader(const std::string& path, std::optional<FolderFormat> format)
      : format_(format), result_{.path = path} {}

  absl::StatusOr<ModelFolder> ReadFile() && {
    const fs::path path = result_.path;
    Weights weights;
    if (const std::string name = path.filename(); name.ends_with(".json")) {
      TP_RETURN_IF_ERROR(AddIndexed(path.parent_path(), name, weights));
      TP_RETURN_IF_ERROR(CheckIndexListsTensors(path, weights));
    } else {
      TP_RETURN_IF_ERROR(AddFile(path.parent_path(), name, weights));
    }
    // Of a lone file's name, only this one tells a loader anything.
    const bool is_lora = path.stem().native() == kDiffusersAdapterStem;
    AddModel("", is_lora ? kDiffusersAdapterStem : kStems[0], weights,
             format_ == FolderFormat::kPaddle);
    return std::move(result_);
  }

  absl::StatusOr<ModelFolder> ReadBeside(const Names& read) && {
    read_ = read;
    TP_RETURN_IF_ERROR(TakePartsAndOtherFiles());
    return std::move(result_);
  }

  absl::StatusOr<ModelFolder> ReadFolder() && {
    const fs::path path = result_.path;
    TP_RETURN_IF_ERROR(TakeModel(path, ""));
    TP_RETURN_IF_ERROR(TakePartsAndOtherFiles());
    if (!optimizers_.empty()) {
      result_.values = Value::Dict({{kOptimizerKey, Value::Dict(std::move(optimizers_))}});
    }
    // A folder of pickled weights may still have a small model in a subfolder.
    const bool has_pickles = Exists(path / ".metadata") || Exists(path / "pytorch_model.bin") ||
                             Exists(path / "pytorch_model.bin.index.json");
    if (result_.stems.contains("") || (!result_.stems.empty() && !has_pickles)) {
      return std::move(result_);
    }
    return absl::NotFoundError(
        absl::StrCat(Quote(path.string()), " has no model.safetensors and no index of shards; ",
                     has_pickles ? "import PyTorch's own formats with `python -m tiepoint import`"
                                 : "name the model's folder, or one safetensors file"));
  }

 private:
  absl::Status TakePartsAndOtherFiles() {
    const fs::path folder = result_.path;
    TP_ASSIGN_OR_RETURN(const Names names, ListVisible(folder));
    for (const std::string& name : names) {
      std::error_code ignored;
      if (fs::is_directory(folder / name, ignored) && CheckName("part", name).ok() &&
          WhyNotEntered(folder / name, name).empty()) {
        TP_RETURN_IF_ERROR(TakeModel(folder / name, name));
      }
    }
    TP_ASSIGN_OR_RETURN(result_.others, OtherFiles::Of(folder, read_));
    return absl::OkStatus();
  }

  // If the folder has one.
  absl::Status TakeModel(const fs::path& folder, const std::string& part) {
    TP_ASSIGN_OR_RETURN(Names names, ListVisible(folder));
    // An index may list shards in a subfolder.
    std::erase_if(names,
                  [&](const std::string& name) { return read_.contains(JoinPath(part, name)); });
    const std::optional<std::string> found = FindStem(names);
    if (!found) return absl::OkStatus();
    const std::string& stem = *found;
    const auto has_index = [&](std::string_view of) {
      return names.contains(absl::StrCat(of, kIndexEnding));
    };
    const auto take = [&](std::string_view of, bool prefers_index) -> absl::StatusOr<Weights> {
      TP_ASSIGN_OR_RETURN(Weights weights, ReadWeights(folder, names, of, prefers_index));
      for (const std::string& file : weights.files) {
        names.erase(file);
        read_.insert(JoinPath(part, file));
      }
      return weights;
    };
    bool is_paddle = format_ ? format_ == FolderFormat::kPaddle
                             : has_index(kPaddleOptimizerStem) || stem == kPaddleAdapterStem;
    TP_ASSIGN_OR_RETURN(const Weights model, take(stem, is_paddle));
    if (const std::string index = IndexFileName(stem); model.files.contains(index)) {
      TP_RETURN_IF_ERROR(CheckIndexListsTensors(folder / index, model));
    }
    is_paddle |= !format_ && model.is_from_numpy && names.contains("config.json");
    AddModel(part, stem, model, is_paddle);
    if (!is_paddle || !has_index(kPaddleOptimizerStem)) return absl::OkStatus();

    TP_ASSIGN_OR_RETURN(const Weights state, take(kPaddleOptimizerStem, true));
    if (state.index.is_quantized) {
      return absl::UnimplementedError(absl::StrCat(
          "the optimizer in ", Quote(folder.string()), " is quantized (ckpt_quant_stage); save ",
          "it again at O0, or import the model alone by naming its index"));
    }
    Weights masters;
    if (state.index.has_master_weights) {
      TP_ASSIGN_OR_RETURN(masters, take(kPaddleMasterStem, true));
      // With skip_save_model_weight, the model's files hold the master weights.
      if (masters.files.empty()) masters = model;
      for (const auto& [name, tensor] : masters.tensors) {
        if (!masters.files.contains(absl::StrCat(stem, kIndexEnding)) ||
            tensor.dtype != DType::kU16)
          continue;
        return absl::NotFoundError(
            absl::StrCat("the master weights are missing: ", Quote(folder.string()),
                         " has none of their files"));
      }
    }
    return AddOptimizer(part, model, state, masters);
  }

  void Add(TensorInfo tensor, std::string_view part, bool is_paddle) {
    tensor.part = part;
    if (is_paddle && tensor.dtype == DType::kU16) tensor.dtype = DType::kBF16;
    result_.tensors.push_back(std::move(tensor));
  }

  void AddModel(const std::string& part, std::string_view stem, const Weights& weights,
                bool is_paddle) {
    result_.stems[part] = std::ranges::count(kStems, stem) > 0 ? stem : kStems[0];
    result_.metadata[part] = weights.metadata;
    for (const auto& [name, tensor] : weights.tensors) Add(tensor, part, is_paddle);
  }

  absl::Status AddOptimizer(const std::string& part, const Weights& model, const Weights& state,
                            const Weights& masters) {
    // Named as a save from Python names it, so that a diff pairs the two.
    const auto refer = [&](TensorInfo tensor, const std::string& parameter, std::string_view slot) {
      const auto word = [](std::string_view text) {
        return absl::StrReplaceAll(text, {{"%", "%25;"}, {"/", "%2f;"}, {"#", "%23;"}});
      };
      tensor.name = tensor.kept_name =
          absl::StrCat("optimizer/", part.empty() ? "#model" : word(part), "/", word(parameter),
                       "/", word(slot));
      const auto weight = model.tensors.find(parameter);
      const bool is_like = weight != model.tensors.end() && weight->second.shape == tensor.shape &&
                           !absl::StrContains(slot, "_pow");
      Add(tensor, kStatePart, /*is_paddle=*/true);
      return Value::TensorRef(tensor.name).WithTag(is_like ? kLikeParameterTag : "");
    };
    std::map<std::string, Value::Entries> slots;
    for (const auto& [name, tensor] : state.tensors) {
      const size_t slash = name.rfind('/');
      if (slash == std::string::npos) {
        return absl::DataLossError(absl::StrCat("the optimizer's tensor ", Quote(name), " in ",
                                                Quote(tensor.file), " is not PARAMETER/SLOT"));
      }
      const std::string parameter = name.substr(0, slash);
      const std::string slot = name.substr(slash + 1);
      slots[parameter].emplace_back(slot, refer(tensor, parameter, slot));
    }
    // PaddleNLP does not list a parameter that has never been stepped.
    for (const auto& [name, tensor] : model.tensors) slots[name];
    for (const auto& [name, tensor] : masters.tensors) slots[name];
    Value::Entries entries;
    for (auto& [parameter, own] : slots) {
      Value::Entries entry = {{"options", Value::Dict({})}, {"state", Value::Dict(std::move(own))}};
      if (const auto master = masters.tensors.find(parameter); master != masters.tensors.end()) {
        entry.emplace_back("master", refer(master->second, parameter, "master"));
      }
      entries.emplace_back(parameter, Value::Dict(std::move(entry)));
    }
    optimizers_.emplace_back(part, Value::Dict(std::move(entries)));
    return absl::OkStatus();
  }

  const std::optional<FolderFormat> format_;
  ModelFolder result_;
  Value::Entries optimizers_;
  Names read_;  // by path within the source
};

}  // namespace

absl::StatusOr<ModelFolder> ModelFolder::Open(const std::string& path,
                                              std::optional<FolderFormat> format) {
  if (!Exists(path)) return absl::NotFoundError(absl::StrCat("there is no ", Quote(path)));
  if (Exists(fs::path(path) / kManifestFile) || Exists(fs::path(path) / kTableFile)) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quote(path),
                     " is a checkpoint already; copy it with `tiepoint cp`, or after an edit, "
                     "accept that with `tiepoint amend`"));
  }
  std::error_code ignored;
  FolderReader reader(path, format);
  return fs::is_directory(path, ignored) ? std::move(reader).ReadFolder()
                                         : std::move(reader).ReadFile();
}

absl::StatusOr<ModelFolder> ModelFolder::OpenBeside(const std::string& folder,
                                                    const FileNames& read) {
  return FolderReader(folder, FolderFormat::kHuggingFace).ReadBeside(read);
}

absl::Status ModelFolder::Read(const TensorInfo& tensor, int64_t offset, std::span<std::byte> out) {
  // Opened anew, since there may be more shards than a process may have files open.
  TP_ASSIGN_OR_RETURN(const auto file, OpenForeignFile(tensor.file));
  return file->ReadAt(tensor.offset + offset, out);
}

}  // namespace tiepoint
