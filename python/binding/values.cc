#include "python/binding/values.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tiepoint/shard/value.h"

namespace tiepoint::python {
namespace {

namespace nb = nanobind;

Value ValueFromMarked(const nb::tuple& node) {
  const auto mark = nb::cast<std::string_view>(node[0]);
  if (mark == "tensor") return Value::TensorRef(nb::cast<std::string>(node[1]));
  if (mark == "own") return ValueFromTree(node[1]).AsOwn();
  if (mark == "tagged") return ValueFromTree(node[2]).WithTag(nb::cast<std::string>(node[1]));
  return Value::PerRank(nb::cast<Value::Key>(node[1]), ValueFromTree(node[2]),
                        nb::cast<bool>(node[3]) ? Value::OnResize::kKeep : Value::OnResize::kError);
}

nb::object UntaggedTree(const Value& value) {
  switch (value.kind()) {
    case Value::Kind::kNone:
      break;
    case Value::Kind::kBool:
      return nb::cast(value.AsBool());
    case Value::Kind::kInt:
      return nb::cast(value.AsInt());
    case Value::Kind::kFloat:
      return nb::cast(value.AsFloat());
    case Value::Kind::kString:
      return nb::cast(value.AsString());
    case Value::Kind::kBytes: {
      const std::string_view bytes = value.AsString().value_or("");
      return nb::bytes(bytes.data(), bytes.size());
    }
    case Value::Kind::kTensor:
      return nb::make_tuple("tensor", value.AsString());
    case Value::Kind::kList: {
      nb::list items;
      for (const Value& item : value.items()) items.append(TreeFromValue(item));
      return items;
    }
    case Value::Kind::kDict: {
      const nb::dict entries;
      for (const auto& [key, entry] : value.entries())
        entries[nb::cast(key)] = TreeFromValue(entry);
      return entries;
    }
    case Value::Kind::kPerRank: {
      nb::list keys;
      for (const auto& entry : value.entries()) keys.append(entry.first);
      return nb::make_tuple("per_rank", keys);
    }
  }
  return nb::none();
}

}  // namespace

Value ValueFromTree(nb::handle tree) {
  if (tree.is_none()) return {};
  if (nb::isinstance<nb::bool_>(tree)) return Value::Bool(nb::cast<bool>(tree));
  if (nb::isinstance<nb::int_>(tree)) return Value::Int(nb::cast<int64_t>(tree));
  if (nb::isinstance<nb::float_>(tree)) return Value::Float(nb::cast<double>(tree));
  if (nb::isinstance<nb::str>(tree)) return Value::String(nb::cast<std::string>(tree));
  if (nb::isinstance<nb::bytes>(tree)) {
    const auto bytes = nb::borrow<nb::bytes>(tree);
    return Value::Bytes(std::string(bytes.c_str(), bytes.size()));
  }
  if (nb::isinstance<nb::list>(tree)) {
    std::vector<Value> items;
    items.reserve(nb::len(tree));
    for (const nb::handle item : nb::borrow<nb::list>(tree)) items.push_back(ValueFromTree(item));
    return Value::List(std::move(items));
  }
  if (nb::isinstance<nb::dict>(tree)) {
    Value::Entries entries;
    entries.reserve(nb::len(tree));
    for (const auto [key, entry] : nb::borrow<nb::dict>(tree)) {
      entries.emplace_back(nb::cast<Value::Key>(key), ValueFromTree(entry));
    }
    return Value::Dict(std::move(entries));
  }
  return ValueFromMarked(nb::cast<nb::tuple>(tree));
}

nb::object TreeFromValue(const Value& value) {
  nb::object tree = UntaggedTree(value);
  if (value.tag().empty()) return tree;
  return nb::make_tuple("tagged", value.tag(), tree);
}

}  // namespace tiepoint::python
