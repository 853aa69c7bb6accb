#include "client/load/match.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/describe.h"
#include "shard/plan/assembly.h"
#include "shard/plan/tie_groups.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

// Matches one StateDict. Its names go by position, followed by those that only its ties mention.
class PartMatcher {
 public:
  PartMatcher(const TensorSource& stored, std::string_view part, const StateDict& dict,
              const ReducedDict& reduced, int as_rank, Match& match)
      : source_(stored),
        part_(part),
        dict_(dict),
        reduced_(reduced),
        as_rank_(as_rank),
        match_(match) {}

  absl::Status Run() {
    // How many of the destination's own groups draw on each recorded tie.
    std::map<int, int> draws;
    for (const std::vector<int>& group : GroupNames()) {
      TP_ASSIGN_OR_RETURN(const int source, FindSource(group));
      std::set<int> drawn;
      for (const int number : group) {
        if (number >= std::ssize(dict_.tensors)) continue;
        if (dict_.tensors[number].second.assembly != nullptr) {
          TP_RETURN_IF_ERROR(AddOwnAssembly(number));
          continue;
        }
        // A name that the checkpoint lacks takes the value of one that it is tied to here.
        const int own = source_.Find(part_, names_[number]);
        const int entry = own >= 0 ? own : source;
        if (entry < 0) {
          match_.missing.push_back({std::string(part_), std::string(names_[number])});
          continue;
        }
        TP_RETURN_IF_ERROR(AddWants(number, source_.table()[entry]));
        drawn.insert(source_.table()[entry].kept);
      }
      for (const int kept : drawn) ++draws[kept];
    }
    for (const TieGroup& tie : source_.info().ties) {
      if (tie.part == part_ && draws[source_.Find(part_, tie.names[0])] > 1)
        match_.split_ties.push_back(tie);
    }
    return absl::OkStatus();
  }

 private:
  std::vector<std::vector<int>> GroupNames() {
    std::vector<NumberedTie> ties;
    absl::flat_hash_map<std::string_view, int> numbers;
    for (int i = 0; i < std::ssize(dict_.tensors); ++i) {
      names_.emplace_back(dict_.tensors[i].first);
      if (!dict_.ties.empty()) numbers[names_.back()] = i;
      if (reduced_.entries[i].first_view != i)
        ties.push_back({{reduced_.entries[i].first_view, i}});
    }
    for (const Tie& tie : dict_.ties) {
      NumberedTie& numbered = ties.emplace_back();
      for (const std::string& name : tie.names) {
        const auto [entry, is_new] = numbers.try_emplace(name, names_.size());
        if (is_new) names_.emplace_back(name);
        numbered.names.push_back(entry->second);
      }
    }
    return JoinTies(names_.size(), ties);
  }

  // The entry of any name of the group, once all are known to hold the same; -1 if there is none.
  absl::StatusOr<int> FindSource(const std::vector<int>& group) const {
    int source = -1;
    for (const int number : group) {
      const int entry = source_.Find(part_, names_[number]);
      if (entry < 0) continue;
      if (source < 0) source = entry;
      const TableEntry& a = source_.table()[source];
      const TableEntry& b = source_.table()[entry];
      if (a.checksum != b.checksum || a.dtype != b.dtype || a.shape != b.shape) {
        return MismatchError(absl::StrCat("the destination ties ", DescribeTensor(part_, a.name),
                                          " to ", Quote(b.name), ", and ", source_.label(),
                                          " holds different values for them; untie them first"));
      }
    }
    return source;
  }

  absl::Status CheckType(std::string_view name, DType dtype, const Shape& shape,
                         const TableEntry& entry) const {
    if (dtype == entry.dtype && shape == entry.shape) return absl::OkStatus();
    return LayoutError(absl::StrCat(DescribeTensor(part_, name), " is ", DTypeName(entry.dtype),
                                    " ", FormatShape(entry.shape), " in ", source_.label(), " and ",
                                    DTypeName(dtype), " ", FormatShape(shape),
                                    " in the destination"));
  }

  absl::Status AddWants(int number, const TableEntry& entry) {
    const auto& [name, tensor] = dict_.tensors[number];
    TP_RETURN_IF_ERROR(CheckType(name, tensor.dtype, tensor.shape, entry));
    match_.wanted[entry.kept] = true;
    const ReducedDict::Entry& reduced = reduced_.entries[number];
    if (reduced.first_view != number) return absl::OkStatus();
    TP_RETURN_IF_ERROR(ClaimMemory(name, reduced.fragments));
    return AddReads(entry, reduced.fragments.held);
  }

  // The destination itself says how the tensor is made of names that the checkpoint offers.
  absl::Status AddOwnAssembly(int number) {
    const auto& [name, tensor] = dict_.tensors[number];
    const Assembly& assembly = *tensor.assembly;
    if (assembly.shape() != tensor.shape) return LayoutError("an assembly has another shape");
    const Fragments& fragments = reduced_.entries[number].fragments;
    TP_RETURN_IF_ERROR(ClaimMemory(name, fragments));
    TP_ASSIGN_OR_RETURN(auto by_block, assembly.Cut(tensor.dtype, fragments.held));
    for (size_t b = 0; b < by_block.size(); ++b) {
      const Assembly::Block& block = assembly.blocks()[b];
      const int found = source_.Find(part_, block.source);
      if (found < 0)
        return LayoutError(absl::StrCat(source_.label(), " lacks ", Quote(block.source)));
      const TableEntry& source = source_.table()[found];
      TP_RETURN_IF_ERROR(CheckType(block.source, tensor.dtype, block.source_shape, source));
      match_.wanted[source.kept] = true;
      TP_RETURN_IF_ERROR(AddReads(source, match_.cuts.emplace_back(std::move(by_block[b]))));
    }
    return absl::OkStatus();
  }

  absl::Status ClaimMemory(std::string_view name, const Fragments& fragments) {
    for (const Fragment& fragment : fragments.held)
      TP_RETURN_IF_ERROR(CheckWritable(name, fragment.view));
    for (const View& padding : fragments.padding) {
      TP_RETURN_IF_ERROR(CheckWritable(name, padding));
      match_.padding.push_back(&padding);
    }
    return absl::OkStatus();
  }

  Want WantOf(const TableEntry& entry, const Fragment& fragment) {
    if (entry.rank_copies != nullptr) {
      for (const RankCopy& copy : *entry.rank_copies) {
        if (copy.box != fragment.box || !std::ranges::binary_search(copy.ranks, as_rank_)) continue;
        return {&match_.cuts.emplace_back(1, fragment.Alone()).front(), copy.file,
                copy.bytes.begin};
      }
    }
    return {&fragment, entry.file, entry.bytes.begin};
  }

  absl::Status AddReads(const TableEntry& entry, const std::vector<Fragment>& fragments) {
    if (entry.assembly == nullptr) {
      for (const Fragment& fragment : fragments) match_.wants.push_back(WantOf(entry, fragment));
      return absl::OkStatus();
    }
    TP_ASSIGN_OR_RETURN(auto by_block, entry.assembly->Cut(entry.dtype, fragments));
    const NameTable& sources = source_.stored_table();
    for (size_t b = 0; b < by_block.size(); ++b) {
      if (by_block[b].empty()) continue;
      const int source = FindName(sources, part_, entry.assembly->blocks()[b].source);
      TP_RETURN_IF_ERROR(
          AddReads(sources[source], match_.cuts.emplace_back(std::move(by_block[b]))));
    }
    return absl::OkStatus();
  }

  absl::Status CheckWritable(std::string_view name, const View& view) const {
    if (view.memory.writable && !view.runs.Repeats()) return absl::OkStatus();
    return LayoutError(absl::StrCat(DescribeTensor(part_, name), " cannot be loaded into: ",
                                    view.memory.writable
                                        ? "its elements share memory, as after a broadcast"
                                        : "it is read-only"));
  }

  const TensorSource& source_;
  const std::string_view part_;
  const StateDict& dict_;
  const ReducedDict& reduced_;
  const int as_rank_;
  Match& match_;
  std::vector<std::string_view> names_;
};

}  // namespace

absl::StatusOr<Match> Match::Of(const TensorSource& stored, const State& destination, int as_rank) {
  Match match;
  match.wanted.resize(stored.table().size());
  TP_ASSIGN_OR_RETURN(const auto parts, PartsOf(destination));
  for (const auto& [part, dict] : parts) {
    if (dict->tensors.empty()) continue;
    match.parts_given.emplace(part);
    TP_ASSIGN_OR_RETURN(match.dicts.emplace_back(), ReducedDict::Of(part, *dict));
    TP_RETURN_IF_ERROR(PartMatcher(stored, part, *dict, match.dicts.back(), as_rank, match).Run());
  }
  return match;
}

absl::Status Match::RefuseMissing(const TensorSource& stored) const {
  if (missing.empty()) return absl::OkStatus();
  return LayoutError(absl::StrCat(stored.label(), " lacks ", FormatTensorNames(missing)));
}

absl::Status Match::ZeroPadding() const {
  for (const View* view : padding) TP_RETURN_IF_ERROR(view->Zero());
  return absl::OkStatus();
}

std::string FormatTensorNames(const std::vector<TensorName>& names) {
  std::vector<std::string> described;
  described.reserve(names.size());
  for (const TensorName& name : names) described.push_back(DescribeTensor(name.part, name.name));
  return FormatList(described);
}

}  // namespace tiepoint
