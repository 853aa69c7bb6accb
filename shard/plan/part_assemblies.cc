#include "shard/plan/part_assemblies.h"

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/describe.h"
#include "shard/limits.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

absl::Status Disagreement(std::string_view name) {
  return LayoutError(absl::StrCat("the ranks would store ", Quote(name),
                                  " under different names; give all of them the same model, or "
                                  "save with names=\"memory\""));
}

}  // namespace

absl::Status PartAssemblies::Add(const v1::Assembly& message, std::optional<uint64_t> checksum) {
  if (message.name().size() > kMaxTensorNameBytes) return LayoutError("a name is too long");
  const auto [found, is_new] = by_name_.try_emplace(message.name());
  Entry& entry = found->second;
  if (!is_new && checksum != entry.checksum) return Disagreement(message.name());
  entry.checksum = checksum.value_or(0);
  if (entry.assembly != nullptr || message.blocks().empty()) return absl::OkStatus();
  auto assembly = Assembly::Of(message);
  if (!assembly.ok()) return InContext(Quote(message.name()), assembly.status());
  entry.assembly = *std::move(assembly);
  return absl::OkStatus();
}

absl::Status PartAssemblies::Finish(FindStored find) {
  for (const auto& [name, entry] : by_name_) {
    if (entry.assembly == nullptr)
      return LayoutError(absl::StrCat("no rank holds the first element of ", Quote(name)));
    std::optional<DType> dtype;
    for (const Assembly::Block& block : entry.assembly->blocks()) {
      const auto stored = find(block.source);
      if (!stored || stored->second != block.source_shape ||
          stored->first != dtype.value_or(stored->first) ||
          (BitWidth(stored->first) < 8 && !entry.assembly->IsRenaming())) {
        return LayoutError(absl::StrCat(Quote(name), " is made of ", Quote(block.source), " ",
                                        FormatShape(block.source_shape),
                                        ", and no such tensor is stored"));
      }
      dtype = stored->first;
      sources_.try_emplace(block.source, name);
    }
  }
  for (const auto& [name, entry] : by_name_) {
    if (!IsSource(name) && find(name)) return Disagreement(name);
  }
  return absl::OkStatus();
}

std::string_view PartAssemblies::StoredName(std::string_view name) const {
  const auto found = by_name_.find(name);
  if (found == by_name_.end() || !found->second.assembly->IsRenaming()) return name;
  return found->second.assembly->blocks()[0].source;
}

std::string_view PartAssemblies::NameInMemory(std::string_view stored_name) const {
  const auto found = sources_.find(stored_name);
  if (found == sources_.end()) return stored_name;
  return found->second;
}

}  // namespace tiepoint
