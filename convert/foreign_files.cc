#include "convert/foreign_files.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "convert/python_json.h"
#include "store/folder/folder_storage.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int64_t kLengthBytes = sizeof(uint64_t);

absl::Status Fault(const fs::path& path, std::string_view what) {
  return absl::DataLossError(absl::StrCat("'", Printable(path.string()), "' ", what));
}

absl::Status CutShort(const fs::path& path, std::string_view how) {
  return Fault(path, absl::StrCat("is truncated: ", how, "; download or copy it again"));
}

absl::StatusOr<std::string> ReadSome(const ReadableFile& file, int64_t offset, int64_t limit) {
  std::string bytes(std::clamp<int64_t>(file.size() - offset, 0, limit), '\0');
  TP_RETURN_IF_ERROR(file.ReadAt(offset, std::as_writable_bytes(std::span(bytes))));
  return bytes;
}

// For a file that does not begin as safetensors does.
absl::Status Identify(const fs::path& path, std::string_view start) {
  if (start.starts_with("PK\3\4") || start.starts_with("\x80\2")) {
    return Fault(path, "is a torch.save file; import it with `python -m tiepoint import`");
  }
  const std::string_view text = absl::StripLeadingAsciiWhitespace(start);
  if (absl::StartsWithIgnoreCase(text, "<!doctype") || absl::StartsWithIgnoreCase(text, "<html")) {
    return Fault(path, "is a web page; download the file itself");
  }
  return Fault(path, "is not a safetensors file");
}

int64_t DataBytes(const Json& header) {
  int64_t bytes = 0;
  for (const Json& entry : header) {
    const auto offsets = entry.find("data_offsets");
    if (offsets != entry.end() && offsets->is_array() && offsets->size() == 2 &&
        offsets->back().is_number_unsigned()) {
      bytes = std::max(bytes, offsets->back().get<int64_t>());
    }
  }
  return bytes;
}

// Only the parser's exception says where the fault is.
absl::StatusOr<Json> ParseJson(const fs::path& path, const std::string& text) {
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    // It begins with the exception's id, and may quote a token of any length.
    const std::string_view what = error.what();
    return Fault(
        path, absl::StrCat("is not valid JSON: ", Printable(what.substr(what.find(' ') + 1, 300)),
                           error.byte > text.size() ? "; it may be truncated" : ""));
  }
}

// A path that leaves the folder belongs to the machine that wrote the index.
std::string LocalPath(const std::string& written) {
  const fs::path path = fs::path(absl::StrReplaceAll(written, {{"\\", "/"}})).lexically_normal();
  const bool leaves = path.is_absolute() || (!path.empty() && *path.begin() == "..") ||
                      absl::StrContains(path.string(), ":/");
  return leaves ? path.filename().string() : path.string();
}

}  // namespace

absl::StatusOr<std::unique_ptr<ReadableFile>> OpenForeignFile(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_symlink(path, ignored) && !fs::exists(path, ignored)) {
    return Fault(
        path,
        absl::StrCat("is a symbolic link to ", Quote(fs::read_symlink(path, ignored).string()),
                     ", which is missing; copy with `cp -rL`, or download it again"));
  }
  TP_ASSIGN_OR_RETURN(const auto folder,
                      OpenFolderStorage(fs::absolute(path, ignored).parent_path().string()));
  TP_ASSIGN_OR_RETURN(auto file, folder->Open(path.filename().string(), Caching::kCached));
  constexpr int64_t kLongestPointer = 1024;
  if (file->size() < kLongestPointer) {
    TP_ASSIGN_OR_RETURN(const std::string text, ReadSome(*file, 0, kLongestPointer));
    if (text.starts_with("version ") && absl::StrContains(text, "\noid sha256:")) {
      return Fault(path, "is a Git LFS pointer, not the file itself; run `git lfs pull`");
    }
  }
  return file;
}

absl::StatusOr<TensorFile> ReadTensorFile(const fs::path& path) {
  TP_ASSIGN_OR_RETURN(const auto file, OpenForeignFile(path));
  TP_ASSIGN_OR_RETURN(const std::string start, ReadSome(*file, 0, 64));
  if (file->size() <= kLengthBytes) {
    return CutShort(path, absl::StrCat("it has only ", file->size(), " bytes"));
  }
  uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length == 0 || length > kMaxSafetensorsHeader) return Identify(path, start);
  TP_ASSIGN_OR_RETURN(const std::string text,
                      ReadSome(*file, kLengthBytes, static_cast<int64_t>(length)));
  if (!absl::StripLeadingAsciiWhitespace(text).starts_with('{')) return Identify(path, start);
  if (text.size() < length) return CutShort(path, "it ends within its header");
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  const int64_t present = file->size() - kLengthBytes - std::ssize(text);
  if (const int64_t wanted = json.is_object() ? DataBytes(json) : 0; present < wanted) {
    return CutShort(path, absl::StrCat("it has ", present, " of ", wanted, " bytes of tensors"));
  }
  absl::StatusOr<SafetensorsHeader> header = ReadSafetensorsHeader(*file);
  if (!header.ok()) return Fault(path, absl::StrCat("is damaged: ", header.status().message()));
  TensorFile result{*std::move(header)};
  if (const auto found = json.find(kSafetensorsMetadataKey);
      found != json.end() && found->is_object()) {
    for (const auto& [key, value] : found->get_ref<const Json::object_t&>()) {
      if (value.is_string()) result.metadata[key] = value.get<std::string>();
    }
  }
  return result;
}

absl::StatusOr<ShardIndex> ReadShardIndex(const fs::path& path) {
  TP_ASSIGN_OR_RETURN(const auto file, OpenForeignFile(path));
  TP_ASSIGN_OR_RETURN(const std::string text, ReadSome(*file, 0, 4 * kMaxSafetensorsHeader));
  TP_ASSIGN_OR_RETURN(const Json json, ParseJson(path, ToStrictJson(text)));
  if (!json.is_object()) return Fault(path, "is not a JSON object");
  const auto map = json.find("weight_map");
  if (map == json.end() || !map->is_object()) {
    return Fault(path, "has no weight_map, so its tensors were not saved whole");
  }
  ShardIndex index;
  for (const auto& [name, shard] : map->get_ref<const Json::object_t&>()) {
    if (!shard.is_string()) return Fault(path, absl::StrCat("names no file for ", Quote(name)));
    index.file_by_tensor[name] = LocalPath(shard.get<std::string>());
  }
  const auto masters = json.find("master_weights");
  const auto stage = json.find("ckpt_quant_stage");
  index.has_master_weights = masters != json.end() && *masters == true;
  index.is_quantized = stage != json.end() && *stage != "O0";
  return index;
}

}  // namespace tiepoint
