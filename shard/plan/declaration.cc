#include "shard/plan/declaration.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "google/protobuf/arena.h"
#include "shard/describe.h"
#include "shard/limits.h"
#include "shard/parts.h"
#include "shard/plan/assembly.h"
#include "shard/plan/cut_memo.h"
#include "shard/plan/notes.h"
#include "shard/value/value_codec.h"
#include "tiepoint/shard/errors.h"
#include "tiepoint/v1/layout.pb.h"
#include "tiepoint/v1/value.pb.h"

namespace tiepoint {
namespace {

// Protobuf would refuse the whole message for one such string, without naming it.
absl::Status CheckUtf8(std::string_view name) {
  if (IsUtf8(name)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the name ", Quote(name), " is not UTF-8"));
}

// A tensor as it is to be stored. Several in memory may each give a part of it.
struct Outgoing {
  std::string_view name;
  const Shape* shape;
  const Tensor* tensor;
  std::vector<Fragment> fragments;
  int same_memory_as = -1;
};

bool HoldsFirstElement(const std::vector<Fragment>& fragments) {
  return std::ranges::any_of(fragments, [](const Fragment& fragment) {
    return std::ranges::all_of(fragment.box.offset, [](int64_t at) { return at == 0; });
  });
}

// Declares the assembly, and adds the sources of which this rank holds something.
absl::Status AddSources(std::string_view name, const Tensor& tensor,
                        const std::vector<Fragment>& held, v1::PartLayout& out,
                        std::vector<Outgoing>& outgoing,
                        absl::flat_hash_map<std::string_view, size_t>& sources) {
  const Assembly& assembly = *tensor.assembly;
  if (assembly.shape() != tensor.shape) return LayoutError("its assembly has another shape");
  v1::AssemblyLayout& declared = *out.add_assemblies();
  declared.set_checksum(assembly.checksum());
  // Only the rank that holds the first element sends the assembly's blocks. It also names every
  // source, so that the coordinator can tell what nobody holds.
  const bool describes = HoldsFirstElement(held);
  if (describes) *declared.mutable_assembly() = assembly.ToProto("", name);
  declared.mutable_assembly()->set_name(name);
  TP_ASSIGN_OR_RETURN(auto by_block, assembly.Cut(tensor.dtype, held));
  for (size_t b = 0; b < by_block.size(); ++b) {
    if (by_block[b].empty() && !describes && !assembly.IsRenaming()) continue;
    const Assembly::Block& block = assembly.blocks()[b];
    const auto [position, is_new] = sources.try_emplace(block.source, outgoing.size());
    if (is_new) outgoing.push_back({block.source, &block.source_shape, &tensor});
    Outgoing& source = outgoing[position->second];
    if (source.tensor->dtype != tensor.dtype || *source.shape != block.source_shape) {
      return LayoutError(absl::StrCat("it differs in dtype or shape from the rest of ",
                                      Quote(block.source), ", as which it is stored"));
    }
    for (Fragment& fragment : by_block[b]) {
      fragment.parameter = held.front().parameter;
      fragment.dtype = tensor.dtype;
      source.fragments.push_back(std::move(fragment));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Outgoing>> ListOutgoing(std::string_view part, const StateDict& dict,
                                                   v1::PartLayout& out, Declaration& declaration) {
  TP_ASSIGN_OR_RETURN(ReducedDict reduced, ReducedDict::Of(part, dict));
  std::vector<Outgoing> outgoing;
  outgoing.reserve(dict.tensors.size());
  absl::flat_hash_map<std::string_view, size_t> sources;
  // In `outgoing`, for each tensor that is stored whole under one name.
  std::vector<int> positions(dict.tensors.size(), -1);
  for (int i = 0; i < std::ssize(dict.tensors); ++i) {
    const auto& [name, tensor] = dict.tensors[i];
    TP_RETURN_IF_ERROR(CheckUtf8(name));
    ReducedDict::Entry& entry = reduced.entries[i];
    if (IsModelPart(part) ? !tensor.is_buffer : tensor.is_optimizer_state) {
      for (Fragment& fragment : entry.fragments.held) {
        fragment.parameter = static_cast<int>(declaration.parameters.size());
        fragment.dtype = tensor.dtype;
      }
      declaration.parameters.emplace_back(part, name);
    }
    const size_t position = outgoing.size();
    if (tensor.assembly == nullptr) {
      outgoing.push_back({name, &tensor.shape, &tensor, std::move(entry.fragments.held)});
    } else {
      const absl::Status added =
          AddSources(name, tensor, entry.fragments.held, out, outgoing, sources);
      if (!added.ok()) return InContext(DescribeTensor(part, name), added);
      if (!tensor.assembly->IsRenaming() || outgoing.size() == position) continue;
    }
    outgoing.back().same_memory_as = positions[entry.first_view];
    positions[i] = static_cast<int>(position);
  }
  return outgoing;
}

// Serialised Layouts join into one, so each part appends its own.
absl::Status DeclarePart(std::string_view part, const StateDict& dict, Declaration& declaration) {
  google::protobuf::Arena arena;
  auto& layout = *google::protobuf::Arena::Create<v1::Layout>(&arena);
  v1::PartLayout& out = *layout.add_parts();
  TP_RETURN_IF_ERROR(CheckUtf8(part));
  TP_RETURN_IF_ERROR(CheckUtf8(dict.file_stem));
  TP_ASSIGN_OR_RETURN(std::vector<Outgoing> outgoing, ListOutgoing(part, dict, out, declaration));
  out.set_name(part);
  out.set_file_stem(dict.file_stem);
  for (const Metadata* texts : {&dict.notes.metadata, &dict.notes.modules}) {
    for (const auto& [key, value] : *texts) {
      if (IsUtf8(key) && IsUtf8(value)) continue;
      return absl::InvalidArgumentError(absl::StrCat("the metadata ", Quote(key), " is not UTF-8"));
    }
  }
  if (IsModelPart(part)) *out.mutable_notes() = ToProto(dict.notes);
  for (Outgoing& stored : outgoing) {
    v1::TensorLayout& declared = *out.add_tensors();
    declared.set_name(stored.name);
    declared.set_dtype(DTypeName(stored.tensor->dtype));
    declared.mutable_shape()->Assign(stored.shape->begin(), stored.shape->end());
    declared.set_may_differ(stored.tensor->may_differ);
    const auto least = stored.tensor->is_buffer ? Tensor::Drift::kAllowed : Tensor::Drift::kRefused;
    declared.set_drift(static_cast<v1::TensorLayout::Drift>(std::max(stored.tensor->drift, least)));
    declared.set_replica_group(stored.tensor->replica_group);
    declared.set_needs_float32(static_cast<v1::NeedsFloat32>(stored.tensor->needs_float32));
    declared.set_store_copy(stored.tensor->store_copy);
    if (stored.same_memory_as >= 0) {
      declared.set_same_memory_as(stored.same_memory_as);
      continue;
    }
    declared.set_box_count(static_cast<int>(stored.fragments.size()));
    for (Fragment& fragment : stored.fragments) {
      declared.mutable_boxes()->Add(fragment.box.offset.begin(), fragment.box.offset.end());
      declared.mutable_boxes()->Add(fragment.box.size.begin(), fragment.box.size.end());
      declaration.fragments.push_back(std::move(fragment));
    }
  }
  for (const Tie& tie : dict.ties) {
    v1::TieLayout& declared = *out.add_ties();
    declared.set_claim(static_cast<v1::TieLayout::Claim>(tie.claim));
    for (const std::string& name : tie.names) {
      TP_RETURN_IF_ERROR(CheckUtf8(name));
      declared.add_names(name);
    }
  }
  if (layout.AppendToString(&declaration.layout)) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("the layout of ", Quote(part), " is too large"));
}

bool IsCut(const StateDict& dict) {
  return std::ranges::any_of(dict.tensors, [](const auto& named) {
    return named.second.assembly != nullptr && !named.second.assembly->IsRenaming();
  });
}

// As DeclarePart. `room` is for the fragments of the parts after it.
absl::Status DeclareCutPart(std::string_view part, const StateDict& dict, size_t room,
                            Declaration& declaration) {
  // A job makes its calls on one thread. A memo checks what it is given, so jobs may share it.
  thread_local std::map<std::string, CutMemo> memos;
  CutMemo& memo = memos[std::string(part)];
  StateDict in_memory = dict;
  CutMemo::Assemblies assemblies;
  for (auto& [name, tensor] : in_memory.tensors) assemblies.push_back(std::move(tensor.assembly));
  Declaration uncut{.parameters = declaration.parameters};
  TP_RETURN_IF_ERROR(DeclarePart(part, in_memory, uncut));
  declaration.fragments.reserve(declaration.fragments.size() + memo.fragment_count() + room);
  const auto cut = [&](Declaration& made) {
    made.parameters = declaration.parameters;
    return DeclarePart(part, dict, made);
  };
  TP_RETURN_IF_ERROR(memo.Append(uncut, std::move(assemblies), cut, declaration));
  declaration.parameters = std::move(uncut.parameters);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Declaration> Declaration::Of(const State& state) {
  Declaration declaration;
  TP_ASSIGN_OR_RETURN(const auto parts, PartsOf(state));
  // Most tensors are one fragment.
  size_t room = state.files.size();
  for (const auto& [part, dict] : parts) room += dict->tensors.size();
  declaration.fragments.reserve(room);
  declaration.parameters.reserve(room);
  for (const auto& [part, dict] : parts) {
    TP_RETURN_IF_ERROR(IsCut(*dict) ? DeclareCutPart(part, *dict, room, declaration)
                                    : DeclarePart(part, *dict, declaration));
  }
  declaration.tensor_layout_size = declaration.layout.size();
  StateDict files;
  for (const auto& [path, contents] : state.files) {
    files.Add(path, Tensor::Whole(DType::kU8, {std::ssize(contents)}, contents.data()));
  }
  TP_RETURN_IF_ERROR(DeclarePart(kFilesPart, files, declaration));

  google::protobuf::Arena arena;
  auto& values = *google::protobuf::Arena::Create<v1::Value>(&arena);
  TP_RETURN_IF_ERROR(ValueCodec::Encode(state.values, values));
  const size_t bytes = declaration.layout.size() + values.ByteSizeLong();
  if (bytes > kMaxDeclarationBytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the layout and plain values take ", bytes, " bytes, more than the limit of ",
                     kMaxDeclarationBytes, "; save large values as tensors"));
  }
  declaration.values = values.SerializeAsString();
  return declaration;
}

absl::StatusOr<Declaration> Declaration::OfFiles(const StateDict& files) {
  Declaration declaration;
  TP_RETURN_IF_ERROR(DeclarePart(kFilesPart, files, declaration));
  return declaration;
}

absl::StatusOr<std::vector<std::pair<std::string_view, const StateDict*>>> PartsOf(
    const State& state) {
  std::vector<std::pair<std::string_view, const StateDict*>> parts = {{kModelPart, &state.model},
                                                                      {kStatePart, &state.tensors}};
  for (const auto& [name, dict] : state.parts) {
    if (name == kModelPart || !IsModelPart(name)) {
      return absl::InvalidArgumentError(
          absl::StrCat("the part name ", Quote(name), " is reserved"));
    }
    parts.emplace_back(name, &dict);
  }
  return parts;
}

absl::StatusOr<ReducedDict> ReducedDict::Of(std::string_view part, const StateDict& dict) {
  ReducedDict reduced;
  reduced.entries.reserve(dict.tensors.size());
  absl::flat_hash_set<std::string_view> names(dict.tensors.size());
  // Distinct views with one hash are chained, which spares an allocation for each tensor.
  absl::flat_hash_map<size_t, int> last_by_hash(dict.tensors.size());
  std::vector<int> before(dict.tensors.size(), -1);
  for (const auto& [name, tensor] : dict.tensors) {
    if (!names.insert(name).second) {
      return LayoutError(absl::StrCat(DescribeTensor(part, name),
                                      " is given twice; give one tensor with several pieces"));
    }
    absl::StatusOr<Fragments> fragments = Fragments::Of(tensor);
    if (!fragments.ok()) return InContext(DescribeTensor(part, name), fragments.status());
    const int position = static_cast<int>(reduced.entries.size());
    int first_view = position;
    if (IsModelPart(part) && !fragments->held.empty()) {
      const Memory& memory = fragments->held.front().view.memory;
      const size_t hash =
          absl::HashOf(memory.address, memory.indirect.get(), tensor.dtype, tensor.shape);
      int& last = last_by_hash.try_emplace(hash, -1).first->second;
      for (int other = last; other >= 0; other = before[other]) {
        const Tensor& earlier = dict.tensors[other].second;
        if (earlier.dtype == tensor.dtype && earlier.shape == tensor.shape &&
            fragments->SameViewAs(reduced.entries[other].fragments)) {
          first_view = other;
        }
      }
      if (first_view == position) before[position] = std::exchange(last, position);
    }
    reduced.entries.push_back({*std::move(fragments), first_view});
  }
  return reduced;
}

}  // namespace tiepoint
