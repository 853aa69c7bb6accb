#include "shard/value/value_codec.h"

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "shard/describe.h"
#include "shard/geometry/checksum.h"
#include "shard/limits.h"

namespace tiepoint {
namespace {

static_assert(static_cast<int>(Value::Kind::kPerRank) == v1::Value::KIND_PER_RANK);

void FindPerRankValues(const Value& value, Value::Path& path,
                       std::map<Value::Path, const Value*>& found) {
  if (value.kind() == Value::Kind::kPerRank) {
    found[path] = &value;
    return;
  }
  const auto descend = [&](Value::Key key, const Value& child) {
    if (child.items().empty() && child.entries().empty()) return;
    path.push_back(std::move(key));
    FindPerRankValues(child, path, found);
    path.pop_back();
  };
  for (int64_t i = 0; i < std::ssize(value.items()); ++i) descend(i, value.items()[i]);
  for (const auto& [key, child] : value.entries()) descend(key, child);
}

uint64_t Mix(uint64_t digest, std::string_view text) {
  return Checksum(std::as_bytes(std::span(text)), digest);
}

// The product keeps two checksums from cancelling in a sum.
uint64_t Mix(uint64_t digest, int64_t number) {
  return Checksum(std::as_bytes(std::span(&number, 1)), digest) * 0x9E3779B97F4A7C15;
}

// As the coordinator counts them.
int64_t CountItems(const Value& value) {
  int64_t count = 0;
  for (const Value& item : value.items()) count += 1 + CountItems(item);
  for (const auto& [key, item] : value.entries()) count += 2 + CountItems(item);
  return count;
}

// Extends `path` to the largest entry, and on while one entry has most of the `items`. Returns how
// many lie there.
int64_t FindBulk(const Value& value, int64_t items, Value::Path& path) {
  const std::pair<Value::Key, Value>* largest = nullptr;
  int64_t most = 0;
  for (const auto& entry : value.entries()) {
    if (const int64_t count = CountItems(entry.second); count >= most) {
      largest = &entry;
      most = count;
    }
  }
  if (largest == nullptr || (!path.empty() && most < items / 2)) return items;
  path.push_back(largest->first);
  return FindBulk(largest->second, most, path);
}

}  // namespace

uint64_t ValueCodec::DigestOfCommon(const Value& value, uint64_t path) {
  using Kind = Value::Kind;
  if (value.is_own_ || value.kind_ == Kind::kPerRank || value.kind_ == Kind::kTensor) return 0;
  if (value.kind_ != Kind::kList && value.kind_ != Kind::kDict)
    return Mix(Mix(Mix(path, static_cast<int64_t>(value.kind_)), value.number_), value.text_);
  uint64_t sum = 0;
  for (int64_t i = 0; i < std::ssize(value.items_); ++i)
    sum += DigestOfCommon(value.items_[i], Mix(path, i));
  for (const auto& [key, child] : value.entries_)
    sum += DigestOfCommon(child, std::visit([&](const auto& one) { return Mix(path, one); }, key));
  return sum;
}

absl::Status ValueCodec::Encode(const Value& value, v1::Value& out) {
  Value::Path path;
  if (const int64_t items = CountItems(value); items > kMaxDeclarationItems) {
    const int64_t there = FindBulk(value, items, path);
    return absl::ResourceExhaustedError(
        absl::StrCat("the plain values have ", items, " items and keys, more than the limit of ",
                     kMaxDeclarationItems, "; the value at ", FormatPath(path), " has ", there,
                     " of them. Save it as an array or a tensor"));
  }
  return Encode(value, path, out);
}

absl::Status ValueCodec::Encode(const Value& value, Value::Path& path, v1::Value& out) {
  if (path.size() > kMaxValueDepth) {
    path.resize(3);
    return absl::ResourceExhaustedError(absl::StrCat(
        "the value at ", FormatPath(path), " nests deeper than the limit of ", kMaxValueDepth));
  }
  out.set_kind(static_cast<v1::Value::Kind>(value.kind_));
  out.set_number(value.number_);
  out.set_is_own(value.is_own_);
  if (!value.text_.empty()) out.set_text(value.text_);
  if (!value.tag_.empty()) out.set_tag(value.tag_);
  for (const Value& item : value.items_) {
    path.emplace_back(out.items_size());
    TP_RETURN_IF_ERROR(Encode(item, path, *out.add_items()));
    path.pop_back();
  }
  for (const auto& [key, item] : value.entries_) {
    *out.add_keys() = EncodeKey(key);
    path.push_back(key);
    TP_RETURN_IF_ERROR(Encode(item, path, *out.add_items()));
    path.pop_back();
  }
  return absl::OkStatus();
}

v1::Key ValueCodec::EncodeKey(const Value::Key& key) {
  v1::Key message;
  if (const auto* text = std::get_if<std::string>(&key)) {
    message.set_text(*text);
  } else {
    message.set_number(std::get<int64_t>(key));
  }
  return message;
}

Value::Key ValueCodec::DecodeKey(const v1::Key& key) {
  if (key.has_text()) return key.text();
  return key.number();
}

Value ValueCodec::Replace(Value root, std::map<Value::Path, Value> replacements) {
  for (auto& [path, replacement] : replacements) {
    Value* node = &root;
    for (const Value::Key& key : path) node = const_cast<Value*>(node->Find(key));
    *node = std::move(replacement);
  }
  return root;
}

std::map<Value::Path, const Value*> FindPerRankValues(const Value& root) {
  std::map<Value::Path, const Value*> found;
  Value::Path path;
  FindPerRankValues(root, path, found);
  return found;
}

}  // namespace tiepoint
