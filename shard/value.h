#ifndef TIEPOINT_SHARD_VALUE_H_
#define TIEPOINT_SHARD_VALUE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace tiepoint {

// A tree of plain values: a step counter, a scheduler's state, a data cursor.
//
// A save merges the ranks' trees. Dicts are joined key by key, and so are per-rank values; all
// else must be equal on the ranks that have it. A tree nests at most 64 deep.
class Value {
 public:
  enum class Kind { kNone, kBool, kInt, kFloat, kString, kBytes, kList, kDict, kTensor, kPerRank };
  // What a load does when the ranks' keys for a per-rank value are not those that were saved.
  enum class OnResize { kError, kKeep };

  using Key = std::variant<int64_t, std::string>;
  // From the root to a node: dict keys, and positions in lists.
  using Path = std::vector<Key>;
  using Entries = std::vector<std::pair<Key, Value>>;

  Value() = default;  // None.
  static Value Bool(bool value);
  static Value Int(int64_t value);
  static Value Float(double value);
  static Value String(std::string text);
  static Value Bytes(std::string bytes);
  static Value List(std::vector<Value> items);
  // Keeps its order. Keys must be distinct.
  static Value Dict(Entries entries);
  // Refers to the tensor of this name in State::tensors.
  static Value TensorRef(std::string name);
  // Differs between ranks on purpose. Ranks that give the same key must give the same value.
  // Per-rank values do not nest.
  static Value PerRank(Key key, Value value, OnResize on_resize = OnResize::kError);

  // A label that is stored and compared with the node and means nothing to Tiepoint. A language
  // binding uses it to tell, say, a tuple from a list.
  Value WithTag(std::string tag) &&;
  const std::string& tag() const { return tag_; }

  // For language bindings: marks a subtree in which the ranks may differ. If all ranks that have it
  // give the same, it is stored as if unmarked. Otherwise it becomes a per-rank value, with those
  // ranks as its keys. The mark is ignored in a per-rank value, and on a subtree that holds one.
  Value AsOwn() &&;

  Kind kind() const { return kind_; }

  // Each is empty if the value is of another kind.
  std::optional<bool> AsBool() const;
  std::optional<int64_t> AsInt() const;
  std::optional<double> AsFloat() const;
  // Of a string, bytes, or a tensor reference. Valid as long as the value.
  std::optional<std::string_view> AsString() const;
  const std::vector<Value>& items() const { return items_; }
  // Of a dict, or of a per-rank value by key.
  const Entries& entries() const { return entries_; }
  OnResize on_resize() const { return on_resize_; }

  // The entry with this key or the list item at this position; null if there is none.
  const Value* Find(const Key& key) const;

  // Floats compare by their bits, so a NaN equals itself.
  friend bool operator==(const Value&, const Value&);

 private:
  friend class StoredValues;
  friend class ValueCodec;
  explicit Value(Kind kind) : kind_(kind) {}

  Kind kind_ = Kind::kNone;
  OnResize on_resize_ = OnResize::kError;
  bool is_own_ = false;
  int64_t number_ = 0;
  std::string text_;
  std::string tag_;
  std::vector<Value> items_;
  Entries entries_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_VALUE_H_
