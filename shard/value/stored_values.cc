#include "shard/value/stored_values.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "shard/limits.h"
#include "shard/value/value_codec.h"

namespace tiepoint {
namespace {

using google::protobuf::internal::WireFormatLite;

// One node, whose children are still bytes.
struct Node {
  // False if they are malformed.
  bool Read(std::string_view bytes) {
    google::protobuf::io::CodedInputStream in(reinterpret_cast<const uint8_t*>(bytes.data()),
                                              static_cast<int>(bytes.size()));
    while (const uint32_t header = in.ReadTag()) {
      const int field = WireFormatLite::GetTagFieldNumber(header);
      const auto type = WireFormatLite::GetTagWireType(header);
      if (uint64_t varint = 0; type == WireFormatLite::WIRETYPE_VARINT) {
        if (!in.ReadVarint64(&varint)) return false;
        if (field == v1::Value::kKindFieldNumber) kind = static_cast<int>(varint);
        if (field == v1::Value::kNumberFieldNumber) number = WireFormatLite::ZigZagDecode64(varint);
      } else if (int length = 0; type == WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
        if (!in.ReadVarintSizeAsInt(&length) || !in.Skip(length) ||
            !Take(field, bytes.substr(in.CurrentPosition() - length, length))) {
          return false;
        }
      } else if (!WireFormatLite::SkipField(&in, header)) {
        return false;
      }
    }
    return in.ConsumedEntireMessage();
  }

  bool Take(int field, std::string_view bytes) {
    if (field == v1::Value::kTextFieldNumber) text = bytes;
    if (field == v1::Value::kTagFieldNumber) tag = bytes;
    if (field == v1::Value::kItemsFieldNumber) items.push_back(bytes);
    if (field == v1::Value::kExtentsFieldNumber)
      return extents.emplace_back().ParseFromString(bytes);
    if (field != v1::Value::kKeysFieldNumber) return true;
    v1::Key key;
    if (!key.ParseFromString(bytes)) return false;
    keys.push_back(ValueCodec::DecodeKey(key));
    return true;
  }

  int kind = v1::Value::KIND_UNSPECIFIED;
  int64_t number = 0;
  std::string_view text;
  std::string_view tag;
  std::vector<std::string_view> items;
  std::vector<Value::Key> keys;
  std::vector<v1::Extent> extents;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const StoredValues>> StoredValues::Parse(std::string bytes) {
  const std::shared_ptr<StoredValues> values(new StoredValues(std::move(bytes)));
  Value::Path path;
  TP_RETURN_IF_ERROR(values->Check(values->bytes_, path).status());
  return values;
}

const Value& StoredValues::root() const {
  absl::call_once(decoded_, [&] { root_ = Decode(bytes_); });
  return root_;
}

absl::StatusOr<bool> StoredValues::Check(std::string_view bytes, Value::Path& path) {
  Node node;
  if (path.size() > kMaxValueDepth || !node.Read(bytes))
    return absl::DataLossError("a value cannot be parsed");
  if (!v1::Value::Kind_IsValid(node.kind))
    return absl::DataLossError(absl::StrCat("a value has the unknown kind ", node.kind));
  const bool is_list = node.kind == v1::Value::KIND_LIST;
  const bool is_per_rank = node.kind == v1::Value::KIND_PER_RANK;
  const bool is_apart = is_per_rank && node.items.empty();
  const size_t values = is_apart ? node.extents.size() : node.items.size();
  if (node.keys.size() != (is_list ? 0 : values))
    return absl::DataLossError("a value has not as many keys as items");
  if (is_apart) per_rank_[path] = {Decode(bytes), std::move(node.extents)};

  bool is_plain = !is_per_rank && node.kind != v1::Value::KIND_TENSOR;
  for (int64_t i = 0; i < std::ssize(node.items); ++i) {
    path.push_back(is_list ? Value::Key(i) : node.keys[i]);
    TP_ASSIGN_OR_RETURN(const bool is_item_plain, Check(node.items[i], path));
    path.pop_back();
    is_plain &= is_item_plain;
    if (path.empty() && !is_list) entries_.push_back({node.keys[i], is_item_plain, node.items[i]});
  }
  return is_plain;
}

Value StoredValues::Decode(std::string_view bytes) {
  Node node;
  node.Read(bytes);
  Value value(static_cast<Value::Kind>(node.kind));
  value.number_ = node.number;
  value.text_ = node.text;
  value.tag_ = node.tag;
  if (node.kind == v1::Value::KIND_LIST) {
    value.items_.reserve(node.items.size());
    for (const std::string_view item : node.items) value.items_.push_back(Decode(item));
  }
  value.entries_.reserve(node.keys.size());
  for (size_t i = 0; i < node.keys.size(); ++i) {
    value.entries_.emplace_back(std::move(node.keys[i]),
                                node.items.empty() ? Value() : Decode(node.items[i]));
  }
  return value;
}

}  // namespace tiepoint
