#include "shard/plan/merge_plan.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "google/protobuf/arena.h"
#include "shard/describe.h"
#include "shard/limits.h"
#include "shard/parts.h"
#include "shard/plan/notes.h"
#include "shard/plan/tie_groups.h"
#include "shard/value/bounded_parse.h"
#include "tiepoint/shard/errors.h"
#include "tiepoint/v1/layout.pb.h"

namespace tiepoint {
namespace {

// All that the ranks have said about one name.
struct Declared {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  Grid grid;
  int first_rank = 0;
  int last_rank = -1;
  int ranks = 0;
  int replica_group = 0;
  bool may_differ = false;
  Tensor::Drift drift = Tensor::Drift::kRefused;
  Tensor::NeedsFloat32 needs_float32 = Tensor::NeedsFloat32::kNo;
  bool store_copy = false;
  std::vector<Region> regions;
};

struct DeclaredPart {
  std::string file_stem;
  // In the order in which they were met, rank by rank.
  std::vector<Declared> tensors;
  absl::flat_hash_map<std::string, int> numbers;
  std::vector<NumberedTie> ties;
  // Ties by name, with a rank that gave each. They may name what a later rank declares.
  std::map<std::pair<std::vector<std::string>, int>, int> named_ties;
};

std::string TypeOf(std::string_view dtype, std::span<const int64_t> shape) {
  return absl::StrCat(Printable(dtype), " ", FormatShape(shape));
}

absl::Status Introduce(const v1::TensorLayout& layout, int rank, Declared& tensor) {
  if (layout.name().size() > kMaxTensorNameBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the name has ", layout.name().size(),
                                                     " bytes, more than the limit of ",
                                                     kMaxTensorNameBytes));
  }
  tensor.name = layout.name();
  tensor.shape.assign(layout.shape().begin(), layout.shape().end());
  tensor.first_rank = rank;
  TP_ASSIGN_OR_RETURN(tensor.dtype, ParseDType(layout.dtype()));
  TP_ASSIGN_OR_RETURN(tensor.grid, Grid::Of(tensor.dtype, tensor.shape));
  return absl::OkStatus();
}

absl::Status AddBoxes(const v1::TensorLayout& layout, Holder holder, Declared& tensor) {
  const auto axes = std::ssize(tensor.grid.shape);
  const int64_t count = layout.box_count();
  // A scalar's boxes take no bytes to declare, so their number needs a bound of its own.
  if (count < 0 || layout.boxes_size() != 2 * axes * count || (axes == 0 && count > 1024)) {
    return LayoutError("its boxes are malformed");
  }
  const int64_t* numbers = layout.boxes().data();
  for (int64_t i = 0; i < count; ++i, ++holder.fragment, numbers += 2 * axes) {
    Box box{Shape(numbers, numbers + axes), Shape(numbers + axes, numbers + (2 * axes))};
    if (!Contains(tensor.grid.shape, box) || Volume(box.size) == 0) {
      return LayoutError(absl::StrCat("a piece of size ", FormatShape(box.size), " at ",
                                      FormatShape(box.offset), " is empty or outside the shape ",
                                      FormatShape(tensor.shape)));
    }
    if (!tensor.regions.empty() && tensor.regions.back().box == box) {
      tensor.regions.back().holders.push_back(holder);
    } else {
      tensor.regions.push_back({std::move(box), {holder}});
    }
  }
  return absl::OkStatus();
}

// Finds the bytes of one group of tied names.
absl::Status FindCovers(std::span<Declared* const> members, MergedTensor& merged) {
  if (members.size() == 1) {
    TP_ASSIGN_OR_RETURN(merged.source, Cover::Of(merged.grid, std::move(members[0]->regions)));
    return absl::OkStatus();
  }
  // If all names are cut alike they are replicas, and may even fill each other's gaps.
  std::vector<Region> pooled;
  for (int32_t member = 0; member < std::ssize(members); ++member) {
    for (Region& region : members[member]->regions) {
      for (Holder& holder : region.holders) holder.member = member;
      pooled.push_back(region);
    }
  }
  absl::StatusOr<Cover> together = Cover::Of(merged.grid, std::move(pooled));
  if (together.ok()) {
    merged.source = *std::move(together);
    return absl::OkStatus();
  }
  for (Declared* member : members) {
    if (member->regions.empty()) continue;
    absl::StatusOr<Cover> cover = Cover::Of(merged.grid, std::move(member->regions));
    if (!cover.ok()) return InContext(absl::StrCat("as ", Quote(member->name)), cover.status());
    if (merged.source.regions().empty()) {
      merged.source = *std::move(cover);
    } else {
      merged.other_copies.push_back(*std::move(cover));
    }
  }
  return merged.source.regions().empty() ? together.status() : absl::OkStatus();
}

absl::StatusOr<MergedTensor> Merge(std::string_view part, std::span<Declared* const> members) {
  const Declared& kept = *members.front();
  MergedTensor merged{std::string(part), {}, kept.dtype, kept.shape, kept.grid};
  bool may_differ = false;
  for (const Declared* member : members) {
    if (member->dtype != kept.dtype || member->shape != kept.shape) {
      return LayoutError(absl::StrCat(
          DescribeTensor(part, kept.name), " is ", TypeOf(DTypeName(kept.dtype), kept.shape),
          " on rank ", kept.first_rank, " and cannot be tied to ", Quote(member->name),
          ", which is ", TypeOf(DTypeName(member->dtype), member->shape), " on rank ",
          member->first_rank));
    }
    merged.names.push_back({member->name, member == &kept || member->store_copy});
    may_differ |= member->may_differ;
    if (member->replica_group == 0 || member->ranks <= member->replica_group)
      merged.drift = std::max(merged.drift, member->drift);
    merged.needs_float32 = std::max(merged.needs_float32, member->needs_float32);
  }
  if (absl::Status status = FindCovers(members, merged); !status.ok()) {
    return InContext(DescribeTensor(part, kept.name), status);
  }
  if (may_differ) {
    merged.drift = Tensor::Drift::kRefused;
    merged.source.KeepLowestRanks();
    for (Cover& copy : merged.other_copies) copy.KeepLowestRanks();
  }
  return merged;
}

absl::Status TooMany(std::string_view what, int64_t limit) {
  return absl::ResourceExhaustedError(
      absl::StrCat("there are more ", what, " than the limit of ", limit));
}

}  // namespace

class MergePlanner {
 public:
  explicit MergePlanner(std::span<const std::string_view> layouts) : layouts_(layouts) {}

  absl::StatusOr<MergePlan> Plan() && {
    for (int rank = 0; rank < std::ssize(layouts_); ++rank) TP_RETURN_IF_ERROR(AddRank(rank));
    for (auto& [name, part] : parts_) TP_RETURN_IF_ERROR(MergePart(name, part));
    AssignDuties();
    return std::move(plan_);
  }

 private:
  absl::Status AddRank(int rank) {
    google::protobuf::Arena arena;
    auto& layout = *google::protobuf::Arena::Create<v1::Layout>(&arena);
    TP_RETURN_IF_ERROR(InContext(absl::StrCat("the layout of rank ", rank),
                                 ParseDeclared(layouts_[rank], layout)));
    pieces_of_rank_ = 0;
    Holder next{.rank = rank};
    for (const v1::PartLayout& part : layout.parts()) TP_RETURN_IF_ERROR(AddPart(part, next));
    return absl::OkStatus();
  }

  absl::Status AddPart(const v1::PartLayout& layout, Holder& next) {
    if (layout.name() == kRankCopiesPart)
      return LayoutError(absl::StrCat("the part name ", Quote(layout.name()), " is reserved"));
    TP_RETURN_IF_ERROR(JoinNotes(layout.notes(), plan_.notes_[layout.name()]));
    DeclaredPart& part = parts_[layout.name()];
    if (part.file_stem.empty()) part.file_stem = layout.file_stem();
    if (!layout.file_stem().empty() && layout.file_stem() != part.file_stem) {
      return LayoutError(absl::StrCat("rank ", next.rank, " chooses the file stem ",
                                      Quote(layout.file_stem()), ", and a lower rank ",
                                      Quote(part.file_stem)));
    }
    struct Seen {
      int number;
      Holder first;
    };
    std::vector<Seen> seen;
    seen.reserve(layout.tensors_size());
    for (const v1::TensorLayout& tensor : layout.tensors()) {
      const auto refuse = [&](const absl::Status& status) {
        return InContext(
            absl::StrCat(DescribeTensor(layout.name(), tensor.name()), " on rank ", next.rank),
            status);
      };
      const auto [entry, is_new] = part.numbers.try_emplace(tensor.name(), part.tensors.size());
      if (is_new) {
        if (++tensors_ > kMaxTensors) return TooMany("tensors", kMaxTensors);
        const absl::Status status = Introduce(tensor, next.rank, part.tensors.emplace_back());
        if (!status.ok()) return refuse(status);
      }
      Declared& declared = part.tensors[entry->second];
      const bool is_alike = tensor.dtype() == DTypeName(declared.dtype) &&
                            std::ranges::equal(tensor.shape(), declared.shape);
      // Only the lowest rank's copy is kept of what may differ, so the others may have any shape.
      if (!is_alike && !(declared.may_differ && tensor.may_differ() && tensor.box_count() >= 0))
        return DescribeClash(layout.name(), tensor.name());
      if (std::exchange(declared.last_rank, next.rank) == next.rank) {
        return refuse(LayoutError("it is given twice"));
      }
      declared.may_differ |= tensor.may_differ();
      if (!v1::TensorLayout::Drift_IsValid(tensor.drift()))
        return refuse(LayoutError("its drift is of no known kind"));
      declared.drift = std::max(declared.drift, static_cast<Tensor::Drift>(tensor.drift()));
      ++declared.ranks;
      declared.replica_group = std::max(declared.replica_group, tensor.replica_group());
      declared.needs_float32 = std::max(declared.needs_float32, FromProto(tensor.needs_float32()));
      declared.store_copy |= tensor.store_copy();

      const v1::TensorLayout* boxes = &tensor;
      Holder first = next;
      if (tensor.has_same_memory_as()) {
        const int earlier = tensor.same_memory_as();
        if (earlier < 0 || earlier >= std::ssize(seen) || tensor.box_count() != 0) {
          return refuse(LayoutError("its memory is that of no earlier tensor"));
        }
        boxes = &layout.tensors(earlier);
        first = seen[earlier].first;
        part.ties.push_back({{seen[earlier].number, entry->second}});
      }
      const int pieces = std::max(boxes->box_count(), 0);
      pieces_of_rank_ += pieces;
      pieces_ += pieces;
      if (pieces_of_rank_ > kMaxPiecesOfRank) {
        return TooMany(absl::StrCat("pieces on rank ", next.rank), kMaxPiecesOfRank);
      }
      if (pieces_ > kMaxPieces) return TooMany("pieces", kMaxPieces);
      const absl::Status added = is_alike ? AddBoxes(*boxes, first, declared) : absl::OkStatus();
      if (!added.ok()) return refuse(added);
      next.fragment += tensor.box_count();
      seen.push_back({entry->second, first});
    }
    for (const v1::TieLayout& tie : layout.ties()) {
      part.named_ties.try_emplace({{tie.names().begin(), tie.names().end()}, tie.claim()},
                                  next.rank);
    }
    PartAssemblies& assemblies = plan_.assemblies_[layout.name()];
    for (const v1::AssemblyLayout& declared : layout.assemblies())
      TP_RETURN_IF_ERROR(assemblies.Add(declared.assembly(), declared.checksum()));
    return absl::OkStatus();
  }

  // Reads the layouts again, so that a good save need not remember who said what.
  absl::Status DescribeClash(std::string_view part_name, std::string_view name) const {
    std::map<std::string, std::vector<int>> ranks_by_type;
    for (int rank = 0; rank < std::ssize(layouts_); ++rank) {
      v1::Layout layout;
      if (!layout.ParseFromString(layouts_[rank])) continue;
      for (const v1::PartLayout& part : layout.parts()) {
        for (const v1::TensorLayout& tensor : part.tensors()) {
          if (part.name() != part_name || tensor.name() != name) continue;
          ranks_by_type[TypeOf(tensor.dtype(), tensor.shape())].push_back(rank);
        }
      }
    }
    std::vector<std::string> claims;
    claims.reserve(ranks_by_type.size());
    for (const auto& [type, ranks] : ranks_by_type) {
      claims.push_back(absl::StrCat(type, " on ", FormatRanks(ranks)));
    }
    return LayoutError(absl::StrCat("the ranks disagree on the dtype or global shape of ",
                                    DescribeTensor(part_name, name), ": ",
                                    FormatList(claims, "; ")));
  }

  absl::Status MergePart(const std::string& name, DeclaredPart& part) {
    plan_.parts_[name] = part.file_stem;
    PartAssemblies& assemblies = plan_.assemblies_[name];
    TP_RETURN_IF_ERROR(
        assemblies.Finish([&](std::string_view stored) -> std::optional<std::pair<DType, Shape>> {
          const auto found = part.numbers.find(stored);
          if (found == part.numbers.end()) return std::nullopt;
          return std::pair(part.tensors[found->second].dtype, part.tensors[found->second].shape);
        }));
    for (const auto& [tie, rank] : part.named_ties) {
      NumberedTie& numbered = part.ties.emplace_back();
      numbered.claim = static_cast<Tie::Claim>(tie.second);
      for (const std::string& member : tie.first) {
        const auto found = part.numbers.find(assemblies.StoredName(member));
        if (found == part.numbers.end()) {
          return LayoutError(absl::StrCat("a tie on rank ", rank, " names ",
                                          DescribeTensor(name, member), ", which no rank gives"));
        }
        numbered.names.push_back(found->second);
      }
    }
    std::vector<std::vector<int>> groups = JoinTies(part.tensors.size(), part.ties);
    const auto name_of = [&](int number) -> const std::string& {
      return part.tensors[number].name;
    };
    std::ranges::sort(groups, {}, [&](const auto& group) -> auto& { return name_of(group[0]); });
    std::vector<Declared*> members;
    for (std::vector<int>& group : groups) {
      // By name, so that the order does not depend on which rank holds what.
      std::ranges::sort(group.begin() + 1, group.end(), {}, name_of);
      members.clear();
      for (int number : group) members.push_back(&part.tensors[number]);
      TP_ASSIGN_OR_RETURN(plan_.tensors_.emplace_back(), Merge(name, members));
    }
    return absl::OkStatus();
  }

  void AssignDuties() {
    plan_.witnesses_.resize(layouts_.size());
    const auto witness = [&](const Region& region) {
      for (const Holder& holder : region.holders) {
        plan_.witnesses_[holder.rank].push_back(holder.fragment);
      }
    };
    for (const MergedTensor& tensor : plan_.tensors_) {
      for (const Region& region : tensor.source.regions()) {
        if (region.holders.size() > 1) witness(region);
      }
      for (const Cover& copy : tensor.other_copies) std::ranges::for_each(copy.regions(), witness);
    }
    for (std::vector<int32_t>& fragments : plan_.witnesses_) {
      std::ranges::sort(fragments);
      fragments.erase(std::unique(fragments.begin(), fragments.end()), fragments.end());
    }
  }

  std::span<const std::string_view> layouts_;
  std::map<std::string, DeclaredPart> parts_;
  MergePlan plan_;
  int64_t tensors_ = 0;
  int64_t pieces_ = 0;
  int64_t pieces_of_rank_ = 0;
};

absl::StatusOr<MergePlan> MergePlan::Of(std::span<const std::string_view> layouts) {
  return MergePlanner(layouts).Plan();
}

absl::flat_hash_set<std::string_view> MergePlan::StateNames() const {
  absl::flat_hash_set<std::string_view> names;
  for (const MergedTensor& tensor : tensors_) {
    if (tensor.part != kStatePart) continue;
    for (const MergedTensor::Name& name : tensor.names) names.insert(name.name);
  }
  return names;
}

}  // namespace tiepoint
