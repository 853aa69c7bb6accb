#include "shard/plan/declaration.h"

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "google/protobuf/arena.h"
#include "shard/describe.h"
#include "shard/errors.h"
#include "shard/limits.h"
#include "shard/parts.h"
#include "shard/value/value_codec.h"
#include "tiepoint/v1/layout.pb.h"
#include "tiepoint/v1/value.pb.h"

namespace tiepoint {
namespace {

// Protobuf would refuse the whole message for one such string, without naming it.
absl::Status CheckUtf8(std::string_view name) {
  if (IsUtf8(name)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the name ", Quote(name), " is not UTF-8"));
}

absl::Status DeclarePart(std::string_view part, const StateDict& dict, v1::PartLayout& out,
                         std::vector<Fragment>& fragments) {
  TP_RETURN_IF_ERROR(CheckUtf8(part));
  TP_RETURN_IF_ERROR(CheckUtf8(dict.file_stem));
  TP_ASSIGN_OR_RETURN(ReducedDict reduced, ReducedDict::Of(part, dict));
  out.set_name(part);
  out.set_file_stem(dict.file_stem);
  for (int i = 0; i < std::ssize(dict.tensors); ++i) {
    const auto& [name, tensor] = dict.tensors[i];
    TP_RETURN_IF_ERROR(CheckUtf8(name));
    v1::TensorLayout& declared = *out.add_tensors();
    declared.set_name(name);
    declared.set_dtype(DTypeName(tensor.dtype));
    declared.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
    declared.set_may_differ(tensor.may_differ);
    declared.set_store_copy(tensor.store_copy);
    ReducedDict::Entry& entry = reduced.entries[i];
    if (entry.first_view != i) {
      declared.set_same_memory_as(entry.first_view);
      continue;
    }
    declared.set_box_count(static_cast<int>(entry.fragments.held.size()));
    for (Fragment& fragment : entry.fragments.held) {
      declared.mutable_boxes()->Add(fragment.box.offset.begin(), fragment.box.offset.end());
      declared.mutable_boxes()->Add(fragment.box.size.begin(), fragment.box.size.end());
      fragments.push_back(std::move(fragment));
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
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Declaration> Declaration::Of(const State& state) {
  google::protobuf::Arena arena;
  auto& layout = *google::protobuf::Arena::Create<v1::Layout>(&arena);
  Declaration declaration;
  TP_ASSIGN_OR_RETURN(const auto parts, PartsOf(state));
  for (const auto& [part, dict] : parts) {
    TP_RETURN_IF_ERROR(DeclarePart(part, *dict, *layout.add_parts(), declaration.fragments));
  }
  StateDict files;
  for (const auto& [path, contents] : state.files) {
    files.Add(path, Tensor::Whole(DType::kU8, {std::ssize(contents)}, contents.data()));
  }
  TP_RETURN_IF_ERROR(DeclarePart(kFilesPart, files, *layout.add_parts(), declaration.fragments));

  auto& values = *google::protobuf::Arena::Create<v1::Value>(&arena);
  TP_RETURN_IF_ERROR(ValueCodec::Encode(state.values, values));
  const size_t bytes = layout.ByteSizeLong() + values.ByteSizeLong();
  if (bytes > kMaxDeclarationBytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the layout and plain values take ", bytes, " bytes, more than the limit of ",
                     kMaxDeclarationBytes, "; save large values as tensors"));
  }
  declaration.layout = layout.SerializeAsString();
  declaration.values = values.SerializeAsString();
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
  absl::flat_hash_map<std::tuple<const void*, const void*, DType, Shape>, std::vector<int>>
      by_start;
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
      auto& earlier = by_start[{memory.address, memory.indirect.get(), tensor.dtype, tensor.shape}];
      for (int other : earlier) {
        if (fragments->SameViewAs(reduced.entries[other].fragments)) first_view = other;
      }
      if (first_view == position) earlier.push_back(position);
    }
    reduced.entries.push_back({*std::move(fragments), first_view});
  }
  return reduced;
}

}  // namespace tiepoint
