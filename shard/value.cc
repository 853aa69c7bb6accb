#include "tiepoint/shard/value.h"

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace tiepoint {

Value Value::Bool(bool value) {
  Value result(Kind::kBool);
  result.number_ = value ? 1 : 0;
  return result;
}

Value Value::Int(int64_t value) {
  Value result(Kind::kInt);
  result.number_ = value;
  return result;
}

Value Value::Float(double value) {
  Value result(Kind::kFloat);
  result.number_ = std::bit_cast<int64_t>(value);
  return result;
}

Value Value::String(std::string text) {
  Value result(Kind::kString);
  result.text_ = std::move(text);
  return result;
}

Value Value::Bytes(std::string bytes) {
  Value result(Kind::kBytes);
  result.text_ = std::move(bytes);
  return result;
}

Value Value::List(std::vector<Value> items) {
  Value result(Kind::kList);
  result.items_ = std::move(items);
  return result;
}

Value Value::Dict(Entries entries) {
  Value result(Kind::kDict);
  result.entries_ = std::move(entries);
  return result;
}

Value Value::TensorRef(std::string name) {
  Value result(Kind::kTensor);
  result.text_ = std::move(name);
  return result;
}

Value Value::PerRank(Key key, Value value, OnResize on_resize) {
  Value result(Kind::kPerRank);
  result.entries_.emplace_back(std::move(key), std::move(value));
  result.on_resize_ = on_resize;
  return result;
}

Value Value::WithTag(std::string tag) && {
  tag_ = std::move(tag);
  return std::move(*this);
}

Value Value::AsOwn() && {
  is_own_ = true;
  return std::move(*this);
}

std::optional<bool> Value::AsBool() const {
  if (kind_ != Kind::kBool) return std::nullopt;
  return number_ != 0;
}

std::optional<int64_t> Value::AsInt() const {
  if (kind_ != Kind::kInt) return std::nullopt;
  return number_;
}

std::optional<double> Value::AsFloat() const {
  if (kind_ != Kind::kFloat) return std::nullopt;
  return std::bit_cast<double>(number_);
}

std::optional<std::string_view> Value::AsString() const {
  if (kind_ != Kind::kString && kind_ != Kind::kBytes && kind_ != Kind::kTensor) {
    return std::nullopt;
  }
  return text_;
}

const Value* Value::Find(const Key& key) const {
  for (const auto& [candidate, value] : entries_) {
    if (candidate == key) return &value;
  }
  const auto* position = std::get_if<int64_t>(&key);
  if (position == nullptr || *position < 0 || *position >= std::ssize(items_)) return nullptr;
  return &items_[*position];
}

bool operator==(const Value& a, const Value& b) {
  return a.kind_ == b.kind_ && a.number_ == b.number_ && a.text_ == b.text_ && a.tag_ == b.tag_ &&
         a.items_ == b.items_ && a.entries_ == b.entries_;
}

}  // namespace tiepoint
