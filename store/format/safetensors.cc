#include "store/format/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/describe.h"
#include "shard/geometry/geometry.h"

namespace tiepoint {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "files and tensors are little-endian");
constexpr int64_t kLengthBytes = sizeof(uint64_t);

absl::StatusOr<Shape> Numbers(const Json& object, const char* key) {
  const auto found = object.find(key);
  const auto is_count = [](const Json& item) { return item.is_number_unsigned(); };
  if (found == object.end() || !found->is_array() ||
      !std::all_of(found->begin(), found->end(), is_count)) {
    return absl::DataLossError(absl::StrCat("its ", key, " is not a list of whole numbers"));
  }
  Shape numbers;
  for (const Json& item : *found) numbers.push_back(item.get<int64_t>());
  return numbers;
}

absl::StatusOr<SafetensorsEntry> ParseEntry(const std::string& name, const Json& object) {
  const auto dtype = object.find("dtype");
  if (dtype == object.end() || !dtype->is_string()) return absl::DataLossError("it has no dtype");
  SafetensorsEntry entry{name};
  TP_ASSIGN_OR_RETURN(entry.dtype, ParseDType(dtype->get_ref<const std::string&>()));
  TP_ASSIGN_OR_RETURN(entry.shape, Numbers(object, "shape"));
  TP_ASSIGN_OR_RETURN(const Shape offsets, Numbers(object, "data_offsets"));
  TP_ASSIGN_OR_RETURN(const Grid grid, Grid::Of(entry.dtype, entry.shape));
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0] ||
      offsets[1] - offsets[0] != grid.bytes) {
    return absl::DataLossError(absl::StrCat("its data_offsets ", FormatShape(offsets),
                                            " do not span ", grid.bytes, " bytes"));
  }
  entry.bytes = {offsets[0], offsets[1]};
  return entry;
}

}  // namespace

std::string EncodeSafetensorsHeader(std::span<const SafetensorsEntry> entries, Metadata metadata) {
  metadata.try_emplace("format", "pt");
  std::string header(kLengthBytes, '\0');
  absl::StrAppend(&header, R"({")", kSafetensorsMetadataKey, R"(":)", Json(metadata).dump());
  for (const SafetensorsEntry& entry : entries) {
    const Json fields = {{"dtype", DTypeName(entry.dtype)},
                         {"shape", entry.shape},
                         {"data_offsets", {entry.bytes.begin, entry.bytes.end}}};
    absl::StrAppend(&header, ",", Json(entry.name).dump(), ":", fields.dump());
  }
  header += '}';
  header.append(-header.size() % kDirectAlignment, ' ');
  const uint64_t length = header.size() - kLengthBytes;
  std::memcpy(header.data(), &length, kLengthBytes);
  return header;
}

absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(const ReadableFile& file) {
  uint64_t length = 0;
  TP_RETURN_IF_ERROR(file.ReadAt(0, std::as_writable_bytes(std::span(&length, 1))));
  if (std::cmp_greater(length, std::min(kMaxSafetensorsHeader, file.size() - kLengthBytes))) {
    return absl::DataLossError(absl::StrCat("it is not a safetensors file: it has ", file.size(),
                                            " bytes and claims a header of ", length));
  }
  std::string text(length, '\0');
  TP_RETURN_IF_ERROR(file.ReadAt(kLengthBytes, std::as_writable_bytes(std::span(text))));
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) return absl::DataLossError("its header is not a JSON object");

  SafetensorsHeader header{kLengthBytes + static_cast<int64_t>(length)};
  for (const auto& [name, object] : json.get_ref<const Json::object_t&>()) {
    if (name == kSafetensorsMetadataKey) continue;
    absl::StatusOr<SafetensorsEntry> entry = ParseEntry(name, object);
    if (!entry.ok()) {
      return absl::DataLossError(
          absl::StrCat("tensor ", Quote(name), ": ", entry.status().message()));
    }
    header.entries.push_back(*std::move(entry));
  }
  std::ranges::stable_sort(header.entries, {}, [](const SafetensorsEntry& entry) {
    return std::pair(entry.bytes.begin, entry.bytes.end);
  });
  int64_t end = 0;
  for (const SafetensorsEntry& entry : header.entries) {
    if (entry.bytes.begin != end) {
      return absl::DataLossError(absl::StrCat("tensor ", Quote(entry.name), " begins at byte ",
                                              entry.bytes.begin, " of the data instead of ", end));
    }
    end = entry.bytes.end;
  }
  if (end != file.size() - header.data_offset) {
    return absl::DataLossError(absl::StrCat("its tensors take ", end, " bytes, and it holds ",
                                            file.size() - header.data_offset));
  }
  return header;
}

std::string EncodeSafetensorsIndex(const std::map<std::string, std::string>& file_by_tensor,
                                   int64_t total_bytes) {
  const Json index = {{"metadata", {{"total_size", total_bytes}}}, {"weight_map", file_by_tensor}};
  return index.dump(2) + "\n";
}

}  // namespace tiepoint
