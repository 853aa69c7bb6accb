#include "shard/value/value_merge.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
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
  // Of an own node: each distinct one, serialised, and the ranks that gave it.
  std::map<std::string, std::vector<int>> own;
};

bool HoldsPerRank(const v1::Value& value) {
  return value.kind() == v1::Value::KIND_PER_RANK ||
         std::ranges::any_of(value.items(), HoldsPerRank);
}

// Puts the own nodes into the tree, once all ranks are merged.
void SettleOwn(const Index& index, v1::Value& merged) {
  for (int i = 0; i < std::ssize(index.children); ++i)
    SettleOwn(index.children[i], *merged.mutable_items(i));
  if (index.own.empty()) return;
  std::map<int, std::string_view> by_rank;
  for (const auto& [node, ranks] : index.own) {
    for (const int rank : ranks) by_rank[rank] = node;
  }
  // We have serialised them ourselves.
  if (index.own.size() == 1)
    return static_cast<void>(merged.ParseFromString(by_rank.begin()->second));
  merged.set_kind(v1::Value::KIND_PER_RANK);
  for (const auto& [rank, node] : by_rank) {
    merged.add_keys()->set_number(rank);
    static_cast<void>(merged.add_items()->ParseFromString(node));
  }
}

class Merger {
 public:
  // `ranks` have all given the same tree.
  Merger(std::span<const int> ranks, absl::FunctionRef<bool(std::string_view)> has_tensor)
      : ranks_(ranks), rank_(ranks.front()), has_tensor_(has_tensor) {}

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

    const bool is_own = given.is_own() && !in_per_rank && !path_.empty() && !HoldsPerRank(given);
    if (is_own && (index.first_rank < 0 || !index.own.empty())) return TakeOwn(given, index);
    if (index.first_rank < 0) {
      index.first_rank = rank_;
      TP_RETURN_IF_ERROR(Adopt(given, merged));
    } else if (!index.own.empty() || given.kind() != merged.kind() ||
               given.number() != merged.number() || given.text() != merged.text() ||
               given.tag() != merged.tag() ||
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
  absl::Status TakeOwn(const v1::Value& given, Index& index) {
    if (index.first_rank < 0) index.first_rank = rank_;
    v1::Value checked;
    Index alone;
    TP_RETURN_IF_ERROR(Merge(given, /*in_per_rank=*/true, checked, alone));
    std::vector<int>& ranks = index.own[checked.SerializeAsString()];
    ranks.insert(ranks.end(), ranks_.begin(), ranks_.end());
    return absl::OkStatus();
  }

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

  std::span<const int> ranks_;
  int rank_;
  absl::FunctionRef<bool(std::string_view)> has_tensor_;
  Value::Path path_;
};

}  // namespace

absl::StatusOr<v1::Value> MergeValues(std::span<const std::string_view> values_by_rank,
                                      absl::FunctionRef<bool(std::string_view)> has_tensor) {
  v1::Value merged;
  Index index;
  // The ranks that have given each distinct tree, by the lowest of them.
  std::map<int, std::vector<int>> alike;
  absl::flat_hash_map<std::string_view, int> lowest;
  for (int rank = 0; rank < std::ssize(values_by_rank); ++rank) {
    const std::string_view bytes = values_by_rank[rank];
    if (!bytes.empty()) alike[lowest.try_emplace(bytes, rank).first->second].push_back(rank);
  }
  for (const auto& [rank, ranks] : alike) {
    const std::string_view bytes = values_by_rank[rank];
    google::protobuf::Arena arena;
    auto& given = *google::protobuf::Arena::Create<v1::Value>(&arena);
    TP_RETURN_IF_ERROR(
        InContext(absl::StrCat("the tree of values of rank ", rank), ParseDeclared(bytes, given)));
    if (given.kind() != v1::Value::KIND_DICT) {
      return absl::InvalidArgumentError(
          absl::StrCat("the plain values of rank ", rank, " are neither None nor a dict"));
    }
    TP_RETURN_IF_ERROR(Merger(ranks, has_tensor).Merge(given, false, merged, index));
  }
  SettleOwn(index, merged);
  return merged;
}

}  // namespace tiepoint
