#include "store/format/name_table.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "shard/geometry/checksum.h"
#include "shard/geometry/geometry.h"
#include "shard/parts.h"
#include "shard/plan/assembly.h"
#include "shard/plan/part_assemblies.h"

namespace tiepoint {
namespace {

using NameKey = std::pair<std::string_view, std::string_view>;
NameKey KeyOf(const TableEntry& entry) { return {entry.part, entry.name}; }

// The entry of an assembled tensor. Its `kept` is still that of its first source, a position in
// `stored`.
TableEntry EntryOf(const NameTable& stored, std::string_view part, const std::string& name,
                   const std::shared_ptr<const Assembly>& assembly) {
  TableEntry entry = stored[FindName(stored, part, assembly->blocks()[0].source)];
  entry.name = name;
  if (assembly->IsRenaming()) return entry;
  entry.shape = assembly->shape();
  entry.bytes = {0, Volume(entry.shape) * (BitWidth(entry.dtype) / 8)};
  entry.assembly = assembly;
  entry.checksum = 0;
  entry.rank_copies = nullptr;
  std::vector<uint64_t> checksums = {assembly->checksum()};
  for (const Assembly::Block& block : assembly->blocks()) {
    const TableEntry& source = stored[FindName(stored, part, block.source)];
    if (source.rank_copies != nullptr && entry.rank_copies == nullptr)
      entry.rank_copies = std::make_shared<std::vector<RankCopy>>();
    entry.needs_float32 = std::max(entry.needs_float32, source.needs_float32);
    checksums.push_back(source.checksum);
    entry.checksum = JoinChecksums(entry.checksum, source.checksum, source.bytes.size());
  }
  if (!assembly->IsConcatenation()) entry.checksum = Checksum(std::as_bytes(std::span(checksums)));
  return entry;
}

// For two entries whose first sources are tied: whether they are made alike, and of tied sources.
bool AreTied(const NameTable& stored, const TableEntry& a, const TableEntry& b) {
  if (a.assembly == nullptr || b.assembly == nullptr) return a.assembly == b.assembly;
  const auto kept = [&](const Assembly::Block& block) {
    return stored[FindName(stored, a.part, block.source)].kept;
  };
  return std::ranges::equal(a.assembly->blocks(), b.assembly->blocks(),
                            [&](const Assembly::Block& x, const Assembly::Block& y) {
                              return x.offset == y.offset && x.source_offset == y.source_offset &&
                                     x.axes == y.axes && kept(x) == kept(y);
                            });
}

}  // namespace

void SortByName(NameTable& table) { std::ranges::sort(table, {}, KeyOf); }

int FindName(const NameTable& table, std::string_view part, std::string_view name) {
  const NameKey key(part, name);
  const auto found = std::ranges::lower_bound(table, key, {}, KeyOf);
  return found != table.end() && KeyOf(*found) == key ? static_cast<int>(found - table.begin())
                                                      : -1;
}

absl::StatusOr<NameTable> Assemble(const NameTable& stored, const v1::TensorTable& recorded) {
  std::map<std::string, PartAssemblies> parts;
  for (const v1::Assembly& message : recorded.assemblies())
    TP_RETURN_IF_ERROR(parts[message.part()].Add(message));
  NameTable table;
  for (auto& [part, assemblies] : parts) {
    const std::string& within = part;
    TP_RETURN_IF_ERROR(
        assemblies.Finish([&](std::string_view name) -> std::optional<std::pair<DType, Shape>> {
          const int found = FindName(stored, within, name);
          if (found < 0) return std::nullopt;
          return std::pair(stored[found].dtype, stored[found].shape);
        }));
    for (const auto& [name, entry] : assemblies.by_name())
      table.push_back(EntryOf(stored, part, name, entry.assembly));
  }
  for (const TableEntry& entry : stored) {
    if (!parts[entry.part].IsSource(entry.name) && !IsUnpublished(entry.part, entry.name))
      table.push_back(entry);
  }
  SortByName(table);
  for (int i = 0; i < std::ssize(table); ++i) {
    TableEntry& entry = table[i];
    const int kept =
        FindName(table, entry.part, parts[entry.part].NameInMemory(stored[entry.kept].name));
    entry.kept = kept >= 0 && kept != i && AreTied(stored, entry, table[kept]) ? kept : i;
    entry.checksum = table[entry.kept].checksum;
  }
  return table;
}

std::vector<std::string> NamesInMemory(const v1::TieGroup& tie) {
  const auto& names = tie.names_in_memory().empty() ? tie.names() : tie.names_in_memory();
  return {names.begin(), names.end()};
}

}  // namespace tiepoint
