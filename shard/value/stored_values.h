#ifndef TIEPOINT_SHARD_VALUE_STORED_VALUES_H_
#define TIEPOINT_SHARD_VALUE_STORED_VALUES_H_

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/call_once.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tiepoint/shard/value.h"
#include "tiepoint/v1/value.pb.h"

namespace tiepoint {

// A serialised v1::Value that has been checked, and is decoded only as far as somebody asks: a node
// takes a few bytes here, and over a hundred as a Value. Threads may share it.
class StoredValues {
 public:
  // Of the root, if that is a dict.
  struct Entry {
    Value::Key key;
    bool is_plain;  // it holds no tensor and no per-rank value
    std::string_view bytes;
  };

  struct PerRank {
    Value keys;                       // each holding None
    std::vector<v1::Extent> extents;  // one for each key
  };

  // kDataLoss if the bytes are not a well-formed tree. No bytes stand for None.
  static absl::StatusOr<std::shared_ptr<const StoredValues>> Parse(std::string bytes);

  // A per-rank value has its keys, each holding None.
  const Value& root() const;
  const std::vector<Entry>& entries() const { return entries_; }
  static Value Decode(const Entry& entry) { return Decode(entry.bytes); }
  const std::map<Value::Path, PerRank>& per_rank() const { return per_rank_; }

 private:
  explicit StoredValues(std::string bytes) : bytes_(std::move(bytes)) {}

  // Returns whether the node is plain.
  absl::StatusOr<bool> Check(std::string_view bytes, Value::Path& path);
  // For a node that has passed Check.
  static Value Decode(std::string_view bytes);

  const std::string bytes_;
  std::vector<Entry> entries_;
  std::map<Value::Path, PerRank> per_rank_;
  mutable absl::once_flag decoded_;
  mutable Value root_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_VALUE_STORED_VALUES_H_
