#include "shard/value/stored_values.h"

#include <cstddef>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "shard/limits.h"
#include "shard/value/value_codec.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

std::string Serialised(const Value& value) {
  v1::Value message;
  EXPECT_OK(ValueCodec::Encode(value, message));
  return message.SerializeAsString();
}

Value Mixed() {
  return Value::Dict({
      {"step", Value::Int(-7)},
      {int64_t{3}, Value::List({Value(), Value::Float(0.5), Value::Bytes({'\0', 'x'}),
                                Value::Dict({{"", Value::Bool(true)}})})
                       .WithTag("tuple")},
      {"moments", Value::List({Value::String("a"), Value::TensorRef("m")})},
  });
}

TEST(StoredValuesTest, EachEntryDecodesAloneToWhatWasEncoded) {
  const Value value = Mixed();
  const auto stored = Must(StoredValues::Parse(Serialised(value)));
  EXPECT_EQ(stored->root(), value);
  std::vector<bool> plain;
  for (const StoredValues::Entry& entry : stored->entries()) {
    EXPECT_EQ(StoredValues::Decode(entry), *value.Find(entry.key));
    plain.push_back(entry.is_plain);
  }
  EXPECT_THAT(plain, ::testing::ElementsAre(true, true, false));
  EXPECT_EQ(Must(StoredValues::Parse(""))->root(), Value());
}

TEST(StoredValuesTest, WhatProtobufRefusesIsRefused) {
  const std::string bytes = Serialised(Mixed());
  for (size_t size = 1; size < bytes.size(); ++size) {
    const std::string cut = bytes.substr(0, size);
    if (v1::Value().ParseFromString(cut)) continue;
    EXPECT_THAT(StoredValues::Parse(cut), Fails(absl::StatusCode::kDataLoss)) << size;
  }
  v1::Value keyless;
  keyless.set_kind(v1::Value::KIND_DICT);
  keyless.add_items();
  EXPECT_THAT(StoredValues::Parse(keyless.SerializeAsString()),
              Fails(absl::StatusCode::kDataLoss, "keys"));
}

TEST(StoredValuesTest, TooManyItemsAreRefusedByTheKeyThatHasThem) {
  Value::Entries loader = {{"epoch", Value::Int(1)}};
  loader.emplace_back("seen", Value::List(std::vector<Value>(kMaxDeclarationItems)));
  Value::Entries root = {{"step", Value::Int(1)}};
  root.emplace_back("loader", Value::Dict(std::move(loader)));
  v1::Value message;
  EXPECT_THAT(ValueCodec::Encode(Value::Dict(std::move(root)), message),
              Fails(absl::StatusCode::kResourceExhausted, "['loader']['seen']", "array"));
}

}  // namespace
}  // namespace tiepoint::testing
