#include "convert/other_files.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "convert/foreign_files.h"
#include "convert/weight_file.h"
#include "store/names.h"
#include "store/storage.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;

constexpr auto kWeightsStems = std::to_array<std::string_view>(
    {"pytorch_model", "adapter_model", "diffusion_pytorch_model", "tf_model", "flax_model",
     "rust_model", "model_state", "consolidated"});
constexpr auto kWeightsEndings =
    std::to_array<std::string_view>({".safetensors", ".safetensors.index.json", ".onnx",
                                     ".onnx_data", ".tflite", ".gguf", ".mlpackage", ".distcp"});
constexpr auto kTextEndings =
    std::to_array<std::string_view>({".jinja", ".json", ".md", ".py", ".txt", ".yaml", ".yml"});
constexpr auto kPickledModels = std::to_array<std::string_view>(
    {"pytorch_model.bin", "adapter_model.bin", "diffusion_pytorch_model.bin"});
constexpr auto kClutter =
    std::to_array<std::string_view>({".git", ".gitattributes", ".gitignore", ".gitkeep", ".cache",
                                     ".huggingface", ".DS_Store", ".ipynb_checkpoints"});
// Attachments are held in memory.
constexpr int64_t kLargestMiB = 64;
constexpr int64_t kTotalMiB = 256;
constexpr int kDeepestFolder = 8;

bool EndsWithAny(std::string_view name, std::span<const std::string_view> endings) {
  return std::ranges::any_of(endings, [&](std::string_view one) { return name.ends_with(one); });
}

bool NamesWeights(std::string_view name) {
  const auto begins = [&](std::string_view stem) { return name.starts_with(stem); };
  const bool is_text = EndsWithAny(name, kTextEndings) && !name.ends_with(".index.json");
  return EndsWithAny(name, kWeightsEndings) ||
         (std::ranges::any_of(kWeightsStems, begins) && !is_text);
}

constexpr std::string_view kOtherWeights = "it belongs to other weights than those imported";

std::string WhyNameIsUnfit(const std::string& inside) {
  if (fs::path(inside).filename().native().starts_with('.')) {
    return "it is hidden, and a checkpoint holds no hidden files";
  }
  if (inside == kStatePart || inside == kManifestFile) {
    return "a checkpoint needs that name for itself";
  }
  if (CheckFilePath(inside).ok()) return "";
  return "its path is too long, is not UTF-8 or has a control character";
}

class Sorter {
 public:
  explicit Sorter(const FileNames& read) : read_(read) {
    for (const std::string& path : read) model_folders_.insert(fs::path(path).parent_path());
  }

  absl::Status Visit(const fs::path& folder, const std::string& within, int depth) {
    TP_ASSIGN_OR_RETURN(const FileNames names, ListFolder(folder));
    for (const std::string& name : names) {
      const fs::path path = folder / name;
      const std::string inside = JoinPath(within, name);
      if (read_.contains(inside) || std::ranges::count(kClutter, name) > 0 ||
          name.starts_with("._")) {
        continue;
      }
      std::error_code ignored;
      const fs::file_status status = fs::status(path, ignored);
      const bool is_folder = fs::is_directory(status);
      // A link to nowhere is attached, so that reading it says what is wrong.
      const int64_t size = fs::is_regular_file(status) ? fs::file_size(path, ignored) : 0;
      std::string cause = is_folder ? WhyNotEntered(path, inside) : WhyNot(inside, status, size);
      if (!cause.empty()) {
        causes_[inside] = std::move(cause);
      } else if (is_folder) {
        TP_RETURN_IF_ERROR(Visit(path, inside, depth + 1));
      } else {
        wanted_.emplace_back(depth, size, inside);
      }
    }
    return absl::OkStatus();
  }

  OtherFiles Finish(const fs::path& folder) && {
    OtherFiles result;
    // Logs and samples in subfolders must not take the room of the config and the tokenizer.
    std::ranges::sort(wanted_);
    int64_t room = kTotalMiB << 20;
    for (const auto& [depth, size, inside] : wanted_) {
      if (size > room) {
        causes_[inside] =
            absl::StrCat("the attached files would be larger than ", kTotalMiB, " MiB in all");
        continue;
      }
      result.attachments[inside] = folder / inside;
      room -= size;
    }
    for (const auto& [inside, cause] : causes_) {
      result.left_out.push_back(absl::StrCat("left out ", Quote(inside), ": ", cause));
    }
    return result;
  }

 private:
  // Such as value_head.safetensors, which is no variant or stale shard of the imported weights.
  bool IsFurtherWeights(const std::string& within, const std::string& name) const {
    if (!name.ends_with(".safetensors") || WeightFile::Of(name).value_or(WeightFile()).is_shard)
      return false;
    if (!model_folders_.contains(within)) return true;
    const std::string stem = name.substr(0, name.find('.'));
    const std::string prefix = JoinPath(within, stem);
    const auto read = read_.lower_bound(prefix);
    const bool is_usual = stem.starts_with("model") ||
                          (stem != "adapter_model" && std::ranges::count(kWeightsStems, stem) > 0);
    return !is_usual && (read == read_.end() || !read->starts_with(prefix));
  }

  std::string WhyNot(const std::string& inside, const fs::file_status& status, int64_t size) const {
    if (std::string cause = WhyNameIsUnfit(inside); !cause.empty()) return cause;
    if (fs::is_other(status)) return "it is a pipe, a socket or a device, not a regular file";
    const std::string name = fs::path(inside).filename();
    const std::string within = fs::path(inside).parent_path();
    // Such as 2_Dense/pytorch_model.bin, without which a sentence-transformers model does not open.
    const bool is_only_copy = std::ranges::count(kPickledModels, name) > 0 && !within.empty() &&
                              !model_folders_.contains(within);
    if (NamesWeights(name) && !is_only_copy && !IsFurtherWeights(within, name))
      return std::string(kOtherWeights);
    return size > kLargestMiB << 20 ? absl::StrCat("it is larger than ", kLargestMiB, " MiB") : "";
  }

  const FileNames& read_;
  FileNames model_folders_;
  std::vector<std::tuple<int, int64_t, std::string>> wanted_;  // depth, size, path
  std::map<std::string, std::string> causes_;
};

}  // namespace

absl::StatusOr<FileNames> ListFolder(const fs::path& folder) {
  FileNames names;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    names.insert(it->path().filename());
  }
  if (!error) return names;
  return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot list ", Quote(folder.string())));
}

std::string WhyNotEntered(const fs::path& folder, const std::string& inside) {
  if (std::string cause = WhyNameIsUnfit(inside); !cause.empty()) return cause;
  std::error_code ignored;
  const std::string name = folder.filename();
  if (name.starts_with("checkpoint-") || fs::exists(folder / kManifestFile, ignored)) {
    return "it is a checkpoint of its own";
  }
  if (NamesWeights(name)) return std::string(kOtherWeights);
  if (access(folder.c_str(), R_OK | X_OK) != 0) return "there is no permission to read it";
  const auto depth = std::ranges::count(inside, '/') + 1;
  if (depth > kDeepestFolder) {
    return absl::StrCat("it is more than ", kDeepestFolder, " folders deep");
  }
  // A link to any folder around this one leads back here.
  const fs::path real = fs::canonical(folder, ignored);
  fs::path above = folder;
  for (int level = 0; level < depth; ++level) {
    above = above.parent_path();
    if (std::ranges::mismatch(real, fs::canonical(above, ignored)).in1 == real.end()) {
      return "it is a link to a folder that holds it";
    }
  }
  return "";
}

absl::StatusOr<OtherFiles> OtherFiles::Of(const fs::path& folder, const FileNames& read) {
  Sorter sorter(read);
  TP_RETURN_IF_ERROR(sorter.Visit(folder, "", 0));
  return std::move(sorter).Finish(folder);
}

absl::StatusOr<std::string> ReadAttachment(const fs::path& path) {
  TP_ASSIGN_OR_RETURN(const auto file, OpenForeignFile(path));
  return ReadAll(*file, file->size());
}

}  // namespace tiepoint
