#include "convert/cast_rule.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/strings/match.h"
#include "base/status_macros.h"
#include "client/load/checkpoint_reader.h"
#include "convert/elements.h"
#include "convert/python_json.h"
#include "shard/plan/assembly.h"
#include "store/format/name_table.h"
#include "store/storage.h"

namespace tiepoint {
namespace {

using Entries = std::vector<const TableEntry*>;
// Where stored bytes lie, which is the same under any names.
using Place = std::tuple<int, int64_t, int64_t>;

constexpr auto kClassKeys =
    std::to_array<std::string_view>({R"("architectures")", R"("model_type")", R"("_class_name")"});
constexpr auto kScaleWords = std::to_array<std::string_view>({"scale", "zero", "absmax", "amax"});

const StoredCheckpoint& StoredOf(const Checkpoint& checkpoint) {
  return CheckpointReader::Of(checkpoint).stored();
}

Entries EntriesOf(const Checkpoint& checkpoint, const std::string& part) {
  Entries entries;
  for (const TableEntry& entry : StoredOf(checkpoint).table()) {
    if (entry.part == part) entries.push_back(&entry);
  }
  return entries;
}

// A tie has those of its kept name.
std::vector<Place> PlacesOf(const Checkpoint& checkpoint, const TableEntry& entry) {
  const StoredCheckpoint& stored = StoredOf(checkpoint);
  Entries sources;
  if (entry.assembly == nullptr) {
    sources.push_back(&stored.table()[entry.kept]);
  } else {
    const NameTable& table = stored.stored_table();
    for (const Assembly::Block& block : entry.assembly->blocks())
      sources.push_back(&table[FindName(table, entry.part, block.source)]);
  }
  std::vector<Place> places;
  for (const TableEntry* one : sources)
    places.emplace_back(one->file, one->bytes.begin, one->bytes.end);
  return places;
}

// "a.b" and "c" for "a.b.c".
std::string_view ModuleOf(std::string_view name) {
  const size_t dot = name.rfind('.');
  return dot == std::string_view::npos ? "" : name.substr(0, dot);
}
std::string_view LeafOf(std::string_view name) { return name.substr(name.rfind('.') + 1); }

bool HasAny(std::string_view text, const auto& words) {
  return std::ranges::any_of(words, [&](auto word) { return absl::StrContains(text, word); });
}

// Each library names its scales in its own way, but all keep them beside the packed tensor.
class Scales {
 public:
  Scales(const Entries& entries, bool is_configured) : is_quantized_(is_configured) {
    for (const TableEntry* entry : entries) {
      const bool is_narrow = !IsPlainFloat(entry->dtype) && entry->dtype != DType::kBool &&
                             BitWidth(entry->dtype) < 64;
      if (!is_narrow || (entry->shape.size() < 2 && !absl::StrContains(entry->name, "weight")))
        continue;
      is_quantized_ = true;
      // Inner tensors, such as "layer.weight.absmax", have the packed one in their module's place.
      holders_.insert({entry->name, ModuleOf(entry->name)});
      if (absl::StrContains(entry->name, ".quant_state.")) {
        const std::string_view name = entry->name;
        holders_.insert(name.substr(0, name.find(".quant_state.")));
      }
    }
    holders_.erase("");
  }

  bool Has(std::string_view name) const {
    const std::string_view leaf = LeafOf(name);
    // bitsandbytes may pack a weight into a floating-point tensor.
    if (holders_.contains(name)) return true;
    if (leaf == "weight" || leaf.ends_with("bias")) return false;
    // Those of activations and caches may have no packed tensor beside them.
    return holders_.contains(ModuleOf(name)) || (is_quantized_ && HasAny(leaf, kScaleWords));
  }

 private:
  bool is_quantized_;
  std::set<std::string_view> holders_;
};

// Whether most of the floating-point bytes have `dtype` already.
bool IsMostly(const Entries& entries, DType dtype) {
  int64_t balance = 0;
  for (const TableEntry* entry : entries) {
    if (IsPlainFloat(entry->dtype))
      balance += entry->dtype == dtype ? entry->bytes.size() : -entry->bytes.size();
  }
  return balance > 0;
}

std::set<Place> PlacesInFloat32(const Checkpoint& checkpoint, const std::string& part, DType dtype,
                                const Float32Names& asked) {
  std::set<Place> places;
  if (BitWidth(dtype) > 16) return places;
  std::set<std::string_view> names;
  if (const auto found = asked.find(part); found != asked.end())
    names.insert(found->second.begin(), found->second.end());
  const auto least =
      dtype == DType::kF16 ? Tensor::NeedsFloat32::kInPlaceOfF16 : Tensor::NeedsFloat32::kAlways;
  for (const TableEntry* entry : EntriesOf(checkpoint, part)) {
    if (entry->needs_float32 < least && !names.contains(entry->name)) continue;
    for (const Place& place : PlacesOf(checkpoint, *entry)) places.insert(place);
  }
  return places;
}

}  // namespace

absl::StatusOr<std::optional<std::map<std::string, DType>>> PlanCast(const Checkpoint& checkpoint,
                                                                     const Checkpoint& view,
                                                                     const std::string& part,
                                                                     DType dtype,
                                                                     const Float32Names& asked) {
  std::string config;
  if (const std::string path = JoinPath(part, "config.json");
      std::ranges::count(checkpoint.files(), path, &FileInfo::path) > 0) {
    TP_ASSIGN_OR_RETURN(config, checkpoint.ReadFile(path));
    config = ToStrictJson(config);
  }
  const bool is_unknown = BitWidth(dtype) == 16 && HasAny(config, kClassKeys) &&
                          !checkpoint.notes(part).declares_float32 && !asked.contains(part);
  const Entries entries = EntriesOf(view, part);
  const Scales scales(entries, absl::StrContains(config, R"("quantization_config")"));
  const std::set<Place> in_float32 = PlacesInFloat32(checkpoint, part, dtype, asked);
  // Somebody has cast such a model before, and has left the rest on purpose.
  const bool is_cast_already = is_unknown && IsMostly(entries, dtype);
  std::map<std::string, DType> dtypes;
  for (const TableEntry* entry : entries) {
    DType& chosen = dtypes[entry->name] = entry->dtype;
    if (!IsPlainFloat(entry->dtype) || scales.Has(entry->name) || is_cast_already) continue;
    if (is_unknown && entry->dtype != dtype) return std::nullopt;
    const bool stays = std::ranges::any_of(
        PlacesOf(view, *entry), [&](const Place& place) { return in_float32.contains(place); });
    chosen = stays ? DType::kF32 : dtype;
  }
  return dtypes;
}

std::vector<std::string> CastableNames(const NameTable& tensors) {
  Entries entries;
  for (const TableEntry& tensor : tensors) entries.push_back(&tensor);
  const Scales scales(entries, /*is_configured=*/false);
  std::vector<std::string> names;
  for (const TableEntry& tensor : tensors) {
    if (IsPlainFloat(tensor.dtype) && !scales.Has(tensor.name)) names.push_back(tensor.name);
  }
  return names;
}

}  // namespace tiepoint
