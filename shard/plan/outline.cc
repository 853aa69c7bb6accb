#include "shard/plan/outline.h"

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"
#include "google/protobuf/arena.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "shard/geometry/checksum.h"
#include "shard/value/bounded_parse.h"

namespace tiepoint {
namespace {

void MoveBoxesOut(v1::Layout& layout, v1::OwnBoxes& own) {
  using Numbers = absl::Span<const int64_t>;
  // The rules, by shape and boxes. Without the shape, tensors whose boxes are equal by chance on
  // some ranks would share a rule only there, and the ranks' outlines would differ.
  absl::flat_hash_map<std::pair<Numbers, Numbers>, int> rules;
  layout.clear_rule_sizes();
  for (v1::PartLayout& part : *layout.mutable_parts()) {
    for (v1::TensorLayout& tensor : *part.mutable_tensors()) {
      if (tensor.box_count() == 0 && tensor.boxes().empty()) continue;
      const auto [rule, is_new] = rules.try_emplace(
          std::pair<Numbers, Numbers>(tensor.shape(), tensor.boxes()), layout.rule_sizes_size());
      tensor.set_rule(rule->second);
      if (!is_new) continue;
      layout.add_rule_sizes(tensor.boxes_size());
      own.mutable_boxes()->MergeFrom(tensor.boxes());
    }
  }
  for (v1::PartLayout& part : *layout.mutable_parts()) {
    for (v1::TensorLayout& tensor : *part.mutable_tensors()) tensor.clear_boxes();
  }
}

}  // namespace

OutlinedLayout OutlinedLayout::Of(std::string_view layout) {
  OutlinedLayout outlined;
  google::protobuf::Arena arena;
  auto& parsed = *google::protobuf::Arena::Create<v1::Layout>(&arena);
  if (ParseDeclared(layout, parsed).ok()) {
    MoveBoxesOut(parsed, outlined.own);
    // Maps would otherwise come in another order in each process.
    google::protobuf::io::StringOutputStream text(&outlined.outline);
    google::protobuf::io::CodedOutputStream coded(&text);
    coded.SetSerializationDeterministic(true);
    static_cast<void>(parsed.SerializeToCodedStream(&coded));
  } else {
    outlined.outline = layout;
  }
  outlined.own.set_outline(IdOfOutline(outlined.outline));
  return outlined;
}

uint64_t IdOfOutline(std::string_view outline) { return Checksum(outline); }

}  // namespace tiepoint
