#include "shard/plan/assembly.h"

#include <cstdint>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shard/geometry/geometry.h"
#include "shard/plan/declaration.h"
#include "shard/plan/merge_plan.h"
#include "tests/support/naive.h"

namespace tiepoint::testing {
namespace {

using ::testing::HasSubstr;

void AddBlock(v1::Assembly& assembly, const std::string& source, const Shape& source_shape,
              const Shape& offset, const Shape& source_offset, const Shape& axes) {
  v1::AssemblyBlock& block = *assembly.add_blocks();
  block.set_source(source);
  block.mutable_source_shape()->Assign(source_shape.begin(), source_shape.end());
  block.mutable_offset()->Assign(offset.begin(), offset.end());
  block.mutable_source_offset()->Assign(source_offset.begin(), source_offset.end());
  block.mutable_axes()->Assign(axes.begin(), axes.end());
}

v1::Assembly Shaped(const Shape& shape) {
  v1::Assembly assembly;
  assembly.mutable_shape()->Assign(shape.begin(), shape.end());
  return assembly;
}

// [2, 6, 4]: "a" with its two halves of rows interleaved, and then "b" transposed.
v1::Assembly Mixed() {
  v1::Assembly assembly = Shaped({2, 6, 4});
  AddBlock(assembly, "a", {6, 4}, {0, 0, 0}, {0, 0}, {2, 1, 3, 0, 1, 3, 1, 1, 0, 2, 4, 2, 1, 1, 1});
  AddBlock(assembly, "b", {4, 6}, {1, 0, 0}, {0, 0}, {6, 1, 1, 1, 1, 4, 2, 1, 0, 1});
  return assembly;
}

// [2, 3]: the rows "x" and "y".
v1::Assembly Stacked(const std::string& second = "y") {
  v1::Assembly assembly = Shaped({2, 3});
  AddBlock(assembly, second, {3}, {1, 0}, {0}, {3, 1, 1, 0, 1});
  AddBlock(assembly, "x", {3}, {0, 0}, {0}, {3, 1, 1, 0, 1});
  return assembly;
}

TEST(AssemblyTest, CutsAnyBoxIntoTheRightElementsOfItsSources) {
  const auto assembly = Must(Assembly::Of(Mixed()));
  std::vector<uint8_t> values(48);
  std::iota(values.begin(), values.end(), 1);
  std::mt19937 random(7);  // NOLINT: the same cases at every run.
  for (int round = 0; round < 300; ++round) {
    Box box;
    for (const int64_t length : assembly->shape()) {
      box.offset.push_back(std::uniform_int_distribution<int64_t>(0, length - 1)(random));
      box.size.push_back(
          std::uniform_int_distribution<int64_t>(1, length - box.offset.back())(random));
    }
    std::vector<std::vector<uint8_t>> expected(2, std::vector<uint8_t>(24));
    for (int64_t i = 0; i < 48; ++i) {
      const Shape at = {i / 24, i / 4 % 6, i % 4};
      bool held = true;
      for (int a = 0; a < 3; ++a)
        held &= at[a] >= box.offset[a] && at[a] < box.offset[a] + box.size[a];
      const int64_t row = (at[1] % 3 * 2) + (at[1] / 3);
      if (held) expected[at[0]][at[0] == 0 ? (row * 4) + at[2] : (at[2] * 6) + at[1]] = values[i];
    }

    uint8_t* first = &values[(box.offset[0] * 24) + (box.offset[1] * 4) + box.offset[2]];
    const Tensor tensor{DType::kU8, assembly->shape(), {{box, first, {24, 4, 1}}}};
    const auto by_block = Must(assembly->Cut(DType::kU8, Must(Fragments::Of(tensor)).held));
    std::vector<std::vector<uint8_t>> found(2, std::vector<uint8_t>(24));
    for (int b = 0; b < 2; ++b) {
      for (const Fragment& fragment : by_block[b]) {
        for (int64_t at = 0; at < Volume(fragment.box.size); ++at) {
          uint8_t& element = found[b][fragment.in_tensor.AddressOf(at)];
          ASSERT_EQ(element, 0);
          ASSERT_TRUE(
              fragment.view.Gather(at, std::as_writable_bytes(std::span(&element, 1))).ok());
        }
      }
    }
    ASSERT_EQ(found, expected) << "round " << round;
  }
}

TEST(AssemblyTest, KnowsWhenItsBytesAreThoseOfItsSourcesInTurn) {
  const auto stacked = Must(Assembly::Of(Stacked()));
  EXPECT_TRUE(stacked->IsConcatenation());
  EXPECT_EQ(stacked->blocks()[0].source, "x");
  EXPECT_FALSE(stacked->IsRenaming());
  EXPECT_FALSE(Must(Assembly::Of(Mixed()))->IsConcatenation());
}

TEST(AssemblyTest, RefusesBlocksThatLeaveEitherSideOrDoNotFillIt) {
  for (const Shape& axes : std::vector<Shape>{{4, 0, 2, 0, 1},
                                              {4, 0, 1, 0, 2},
                                              {4, 1, 1, 0, 1},
                                              {4, 0, 1, 0, 0},
                                              {4, 0, -1, 0, 1},
                                              {4, 0, INT64_MAX, 0, 1},
                                              {2, 0, 1, 0, 1, 2, 0, 1, 0, 2},
                                              {3, 0, 1, 0, 1},
                                              {4, 0, 1}}) {
    v1::Assembly assembly = Shaped({4});
    AddBlock(assembly, "x", {4}, {0}, {0}, axes);
    EXPECT_FALSE(Assembly::Of(assembly).ok()) << assembly.DebugString();
  }
}

// What planning says of ranks that each hold one row, or none, under their own assembly.
std::string Planned(const std::vector<std::pair<int, v1::Assembly>>& ranks) {
  std::vector<std::string> layouts;
  const std::vector<uint8_t> memory(3);
  for (const auto& [row, assembly] : ranks) {
    Tensor tensor = Tensor::Shard(DType::kU8, {2, 3}, {{row, 0}, {1, 3}}, memory.data());
    if (!assembly.blocks().empty()) tensor.assembly = Must(Assembly::Of(assembly));
    State state;
    state.model.Add("w", tensor);
    layouts.push_back(Must(Declaration::Of(state)).layout);
  }
  const auto plan = MergePlan::Of(std::vector<std::string_view>(layouts.begin(), layouts.end()));
  if (!plan.ok()) return std::string(plan.status().message());
  std::string names;
  for (const MergedTensor& tensor : plan->tensors()) names += tensor.names[0].name;
  return names;
}

TEST(AssemblyTest, APlanStoresTheSourcesOnlyIfAllRanksAgreeAndNothingIsMissing) {
  EXPECT_EQ(Planned({{0, Stacked()}, {1, Stacked()}}), "xy");
  EXPECT_THAT(Planned({{0, Stacked()}}), HasSubstr("'y'"));
  EXPECT_THAT(Planned({{1, Stacked()}}), HasSubstr("no rank holds the first element of 'w'"));
  EXPECT_THAT(Planned({{0, Stacked()}, {1, Stacked("z")}}), HasSubstr("under different names"));
  EXPECT_THAT(Planned({{0, Stacked()}, {1, {}}}), HasSubstr("under different names"));
}

}  // namespace
}  // namespace tiepoint::testing
