#include "shard/value/value_merge.h"

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "google/protobuf/arena.h"
#include "shard/describe.h"
#include "shard/limits.h"
#include "shard/value/bounded_parse.h"
#include "shard/value/value_codec.h"
#include "tiepoint/shard/errors.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {
namespace {

// Stands beside a node of the merged tree, so that merging another rank need not search it.
struct Index {
  int first_rank = -1;
  int last_rank = -1;
  std::vector<Index> children;
  absl::flat_hash_map<Value::Key, int> positions;
};

class Merger {
 public:
  Merger(int rank, absl::FunctionRef<bool(std::string_view)> has_tensor)
      : rank_(rank), has_tensor_(has_tensor) {}

  absl::Status Merge(const v1::Value& given, bool in_per_rank, v1::Value& merged, Index& index) {
    const bool is_list = given.kind() == v1::Value::KIND_LIST;
    const bool is_per_rank = given.kind() == v1::Value::KIND_PER_RANK;
    const bool has_keys = is_per_rank || given.kind() == v1::Value::KIND_DICT;
    if (path_.size() > kMaxValueDepth || !v1::Value::Kind_IsValid(given.kind()) ||
        (!is_list && given.items_size() != (has_keys ? given.keys_size() : 0))) {
      return Refuse("is malformed");
    }
    if (is_per_rank && in_per_rank) return Refuse("is a per-rank value inside another");
    if (std::exchange(index.last_rank, rank_) == rank_) return Refuse("is given twice");

    if (index.first_rank < 0) {
      index.first_rank = rank_;
      TP_RETURN_IF_ERROR(Adopt(given, merged));
    } else if (given.kind() != merged.kind() || given.number() != merged.number() ||
               given.text() != merged.text() || given.tag() != merged.tag() ||
               (is_list && given.items_size() != merged.items_size())) {
      return MismatchError(
          absl::StrCat("the value at ", FormatPath(path_), " differs between rank ",
                       index.first_rank, " and rank ", rank_,
                       in_per_rank ? ", which give the same PerRank key"
                                   : "; wrap it in PerRank if it differs on purpose"));
    }

    for (int i = 0; i < given.items_size(); ++i) {
      int position = i;
      if (has_keys) {
        path_.push_back(ValueCodec::DecodeKey(given.keys(i)));
        position = index.positions.try_emplace(path_.back(), merged.items_size()).first->second;
      } else {
        path_.emplace_back(i);
      }
      if (position == merged.items_size()) {
        if (has_keys) *merged.add_keys() = given.keys(i);
        merged.add_items();
        index.children.emplace_back();
      }
      TP_RETURN_IF_ERROR(Merge(given.items(i), in_per_rank || is_per_rank,
                               *merged.mutable_items(position), index.children[position]));
      path_.pop_back();
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Adopt(const v1::Value& given, v1::Value& merged) const {
    if (given.kind() == v1::Value::KIND_TENSOR && !has_tensor_(given.text())) {
      return LayoutError(absl::StrCat("the value at ", FormatPath(path_), " on rank ", rank_,
                                      " refers to ", DescribeTensor(kStatePart, given.text()),
                                      ", which no rank gives"));
    }
    merged.set_kind(given.kind());
    merged.set_number(given.number());
    if (!given.text().empty()) merged.set_text(given.text());
    if (!given.tag().empty()) merged.set_tag(given.tag());
    return absl::OkStatus();
  }

  absl::Status Refuse(std::string_view fault) const {
    return absl::InvalidArgumentError(
        absl::StrCat("the value at ", FormatPath(path_), " on rank ", rank_, " ", fault));
  }

  int rank_;
  absl::FunctionRef<bool(std::string_view)> has_tensor_;
  Value::Path path_;
};

}  // namespace

absl::StatusOr<v1::Value> MergeValues(std::span<const std::string_view> values_by_rank,
                                      absl::FunctionRef<bool(std::string_view)> has_tensor) {
  v1::Value merged;
  Index index;
  absl::flat_hash_set<std::string_view> seen;
  for (int rank = 0; rank < std::ssize(values_by_rank); ++rank) {
    const std::string_view bytes = values_by_rank[rank];
    if (bytes.empty() || !seen.insert(bytes).second) continue;
    google::protobuf::Arena arena;
    auto& given = *google::protobuf::Arena::Create<v1::Value>(&arena);
    TP_RETURN_IF_ERROR(
        InContext(absl::StrCat("the tree of values of rank ", rank), ParseDeclared(bytes, given)));
    if (given.kind() != v1::Value::KIND_DICT) {
      return absl::InvalidArgumentError(
          absl::StrCat("the plain values of rank ", rank, " are neither None nor a dict"));
    }
    TP_RETURN_IF_ERROR(Merger(rank, has_tensor).Merge(given, false, merged, index));
  }
  return merged;
}

}  // namespace tiepoint
