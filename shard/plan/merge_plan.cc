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
#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "google/protobuf/arena.h"
#include "shard/describe.h"
#include "shard/limits.h"
#include "shard/parts.h"
#include "shard/plan/notes.h"
#include "shard/plan/outline.h"
#include "shard/plan/rule_covers.h"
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
  int last_group = -1;
  int ranks = 0;
  int replica_group = 0;
  bool may_differ = false;
  Tensor::Drift drift = Tensor::Drift::kRefused;
  Tensor::NeedsFloat32 needs_float32 = Tensor::NeedsFloat32::kNo;
  bool store_copy = false;
  absl::InlinedVector<Given, 1> given;
};

struct DeclaredPart {
  std::string file_stem;
  // In the order in which they were met, by the lowest rank.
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

absl::StatusOr<MergedTensor> Merge(std::string_view part, std::span<Declared* const> members,
                                   RuleCovers& covers) {
  const Declared& kept = *members.front();
  MergedTensor merged{std::string(part), {}, kept.dtype, kept.shape, kept.grid};
  bool may_differ = false;
  absl::InlinedVector<std::span<const Given>, 1> given;
  for (const Declared* member : members) {
    if (member->dtype != kept.dtype || member->shape != kept.shape) {
      return LayoutError(absl::StrCat(
          DescribeTensor(part, kept.name), " is ", TypeOf(DTypeName(kept.dtype), kept.shape),
          " on rank ", kept.first_rank, " and cannot be tied to ", Quote(member->name),
          ", which is ", TypeOf(DTypeName(member->dtype), member->shape), " on rank ",
          member->first_rank));
    }
    merged.names.push_back({member->name, member == &kept || member->store_copy});
    given.emplace_back(member->given);
    may_differ |= member->may_differ;
    if (member->replica_group == 0 || member->ranks <= member->replica_group)
      merged.drift = std::max(merged.drift, member->drift);
    merged.needs_float32 = std::max(merged.needs_float32, member->needs_float32);
  }
  if (absl::Status status = covers.Apply(given, may_differ, merged); !status.ok()) {
    return InContext(DescribeTensor(part, kept.name), status);
  }
  if (may_differ) merged.drift = Tensor::Drift::kRefused;
  return merged;
}

absl::Status TooMany(std::string_view what, int64_t limit) {
  return absl::ResourceExhaustedError(
      absl::StrCat("there are more ", what, " than the limit of ", limit));
}

}  // namespace

class MergePlanner {
 public:
  explicit MergePlanner(std::span<const v1::OwnBoxes> ranks) : ranks_(ranks), covers_(ranks) {}

  absl::StatusOr<MergePlan> Plan(const std::map<uint64_t, std::string>& outlines) && {
    absl::flat_hash_map<uint64_t, size_t> numbers;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      const uint64_t id = ranks_[rank].outline();
      const auto [number, is_new] = numbers.try_emplace(id, groups_.size());
      if (is_new) groups_.push_back({outlines.at(id)});
      groups_[number->second].ranks.push_back(rank);
    }
    for (int group = 0; group < std::ssize(groups_); ++group) TP_RETURN_IF_ERROR(AddGroup(group));
    for (auto& [name, part] : parts_) TP_RETURN_IF_ERROR(MergePart(name, part));
    AssignDuties();
    return std::move(plan_);
  }

 private:
  // The ranks that have one outline. In messages, the lowest stands for all.
  struct Group {
    std::string_view outline;
    std::vector<int> ranks;
  };
  struct Cursor {
    int group = 0;
    int rank = 0;
    int fragment = 0;
  };

  absl::Status AddGroup(int group) {
    Cursor next{group, groups_[group].ranks.front()};
    google::protobuf::Arena arena;
    auto& layout = *google::protobuf::Arena::Create<v1::Layout>(&arena);
    TP_RETURN_IF_ERROR(InContext(absl::StrCat("the layout of rank ", next.rank),
                                 ParseDeclared(groups_[group].outline, layout)));
    TP_RETURN_IF_ERROR(covers_.AddGroup(groups_[group].ranks, layout.rule_sizes()));
    pieces_of_rank_ = 0;
    for (const v1::PartLayout& part : layout.parts()) TP_RETURN_IF_ERROR(AddPart(part, next));
    return absl::OkStatus();
  }

  absl::Status AddPart(const v1::PartLayout& layout, Cursor& next) {
    const int ranks = static_cast<int>(groups_[next.group].ranks.size());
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
      int first_fragment;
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
      if (std::exchange(declared.last_group, next.group) == next.group) {
        return refuse(LayoutError("it is given twice"));
      }
      declared.may_differ |= tensor.may_differ();
      if (!v1::TensorLayout::Drift_IsValid(tensor.drift()))
        return refuse(LayoutError("its drift is of no known kind"));
      declared.drift = std::max(declared.drift, static_cast<Tensor::Drift>(tensor.drift()));
      declared.ranks += ranks;
      declared.replica_group = std::max(declared.replica_group, tensor.replica_group());
      declared.needs_float32 = std::max(declared.needs_float32, FromProto(tensor.needs_float32()));
      declared.store_copy |= tensor.store_copy();

      const v1::TensorLayout* boxes = &tensor;
      int first = next.fragment;
      if (tensor.has_same_memory_as()) {
        const int earlier = tensor.same_memory_as();
        if (earlier < 0 || earlier >= std::ssize(seen) || tensor.box_count() != 0) {
          return refuse(LayoutError("its memory is that of no earlier tensor"));
        }
        boxes = &layout.tensors(earlier);
        first = seen[earlier].first_fragment;
        part.ties.push_back({{seen[earlier].number, entry->second}});
      }
      const int pieces = std::max(boxes->box_count(), 0);
      pieces_of_rank_ += pieces;
      pieces_ += int64_t{pieces} * ranks;
      if (pieces_of_rank_ > kMaxPiecesOfRank) {
        return TooMany(absl::StrCat("pieces on rank ", next.rank), kMaxPiecesOfRank);
      }
      if (pieces_ > kMaxPieces) return TooMany("pieces", kMaxPieces);
      if (is_alike && (boxes->box_count() != 0 || boxes->has_rule())) {
        const Given given{next.group, boxes->has_rule() ? boxes->rule() : -1, boxes->box_count(),
                          first};
        if (!covers_.Fits(given, declared.grid))
          return refuse(LayoutError("its boxes are malformed"));
        declared.given.push_back(given);
      }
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
    for (const auto& [outline, ranks] : groups_) {
      v1::Layout layout;
      if (!ParseDeclared(outline, layout).ok()) continue;
      for (const v1::PartLayout& part : layout.parts()) {
        for (const v1::TensorLayout& tensor : part.tensors()) {
          if (part.name() != part_name || tensor.name() != name) continue;
          std::ranges::copy(
              ranks, std::back_inserter(ranks_by_type[TypeOf(tensor.dtype(), tensor.shape())]));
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
      TP_ASSIGN_OR_RETURN(plan_.tensors_.emplace_back(), Merge(name, members, covers_));
    }
    return absl::OkStatus();
  }

  void AssignDuties() {
    plan_.witnesses_.resize(ranks_.size());
    for (const MergedTensor& tensor : plan_.tensors_) {
      const auto witness = [&](const Region& region) {
        for (const Holder& holder : region.holders)
          plan_.witnesses_[holder.rank].push_back(tensor.FragmentOf(holder));
      };
      for (const int region : tensor.source.replicated()) witness(tensor.source.regions()[region]);
      for (const Cover& copy : tensor.other_copies) std::ranges::for_each(copy.regions(), witness);
    }
    for (std::vector<int32_t>& fragments : plan_.witnesses_) {
      std::ranges::sort(fragments);
      fragments.erase(std::unique(fragments.begin(), fragments.end()), fragments.end());
    }
  }

  std::span<const v1::OwnBoxes> ranks_;
  std::vector<Group> groups_;  // by their lowest ranks
  RuleCovers covers_;
  std::map<std::string, DeclaredPart> parts_;
  MergePlan plan_;
  int64_t tensors_ = 0;
  int64_t pieces_ = 0;
  int64_t pieces_of_rank_ = 0;
};

absl::StatusOr<MergePlan> MergePlan::Of(std::span<const v1::OwnBoxes> ranks,
                                        const std::map<uint64_t, std::string>& outlines) {
  return MergePlanner(ranks).Plan(outlines);
}

absl::StatusOr<MergePlan> MergePlan::Of(std::span<const std::string_view> layouts) {
  std::vector<v1::OwnBoxes> ranks;
  std::map<uint64_t, std::string> outlines;
  for (const std::string_view layout : layouts) {
    auto [outline, own] = OutlinedLayout::Of(layout);
    outlines.try_emplace(own.outline(), std::move(outline));
    ranks.push_back(std::move(own));
  }
  return Of(ranks, outlines);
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
