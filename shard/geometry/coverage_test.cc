#include "shard/geometry/coverage.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "shard/geometry/fragment.h"
#include "tests/support/naive.h"

namespace tiepoint::testing {
namespace {

absl::StatusOr<Cover> CoverOf(const Shape& shape, const std::vector<Box>& boxes) {
  std::vector<Region> regions;
  regions.reserve(boxes.size());
  for (int rank = 0; rank < std::ssize(boxes); ++rank) regions.push_back({boxes[rank], {{rank}}});
  return Cover::Of(Must(Grid::Of(DType::kU8, shape)), std::move(regions));
}

bool Holds(const Box& box, int64_t i, int64_t j, int64_t k) {
  const Shape index = {i, j, k};
  return std::ranges::all_of(Shape{0, 1, 2}, [&](int64_t axis) {
    return index[axis] >= box.offset[axis] && index[axis] < box.offset[axis] + box.size[axis];
  });
}

bool CoversByCounting(const Shape& shape, const std::vector<Box>& boxes) {
  for (int64_t n = 0; n < Count(shape); ++n) {
    std::set<std::pair<Shape, Shape>> distinct;
    for (const Box& box : boxes) {
      if (Holds(box, n / shape[2] / shape[1], n / shape[2] % shape[1], n % shape[2]))
        distinct.emplace(box.offset, box.size);
    }
    if (distinct.size() != 1) return false;
  }
  return true;
}

TEST(CoverageTest, AgreesWithCountingEachElement) {
  Random random;
  int refused = 0;
  for (int round = 0; round < 2000; ++round) {
    const Shape shape = {random.Between(1, 5), random.Between(1, 5), random.Between(1, 5)};
    Tensor tensor{DType::kU8, shape, CutAtRandom(random, shape)};
    for (Piece& piece : tensor.pieces) piece.memory = &tensor;
    std::vector<Box> boxes;
    for (const Fragment& fragment : Must(Fragments::Of(tensor)).held) boxes.push_back(fragment.box);
    ASSERT_OK(CoverOf(shape, boxes));

    // Move, drop or repeat one box.
    Box& victim = boxes[random.Between(0, std::ssize(boxes) - 1)];
    const int64_t axis = random.Between(0, 2);
    if (random.OneIn(2)) {
      victim.offset[axis] = random.Between(0, shape[axis] - victim.size[axis]);
    } else {
      victim = boxes[random.Between(0, std::ssize(boxes) - 1)];
    }
    const bool covers = CoverOf(shape, boxes).ok();
    ASSERT_EQ(covers, CoversByCounting(shape, boxes)) << "round " << round;
    refused += covers ? 0 : 1;
  }
  EXPECT_GT(refused, 300);
}

TEST(CoverageTest, AcceptsAPinwheelThatNoSeriesOfCutsMakes) {
  EXPECT_OK(CoverOf(
      {3, 3},
      {{{0, 0}, {1, 2}}, {{0, 2}, {2, 1}}, {{2, 1}, {1, 2}}, {{1, 0}, {2, 1}}, {{1, 1}, {1, 1}}}));
}

TEST(CoverageTest, NamesTheWholeOfAGap) {
  EXPECT_THAT(CoverOf({4, 6}, {{{0, 0}, {4, 2}}, {{0, 5}, {4, 1}}}),
              Fails(ErrorKind::kLayout, "[0:4, 2:5]", "ranks 0, 1"));
}

// Comparing these in pairs would take 10^11 steps, far past the test's time limit.
TEST(CoverageTest, HandlesHalfAMillionBoxes) {
  std::vector<Box> boxes;
  boxes.reserve(700L * 700);
  for (int64_t n = 0; n < 700L * 700; ++n) boxes.push_back({{n % 700 * 2, n / 700 * 3}, {2, 3}});
  EXPECT_EQ(Must(CoverOf({1400, 2100}, boxes)).regions().size(), boxes.size());
}

TEST(GridTest, RefusesShapesThatCannotBeStored) {
  EXPECT_THAT(Grid::Of(DType::kU8, Shape{2, -1}), Fails(ErrorKind::kLayout, "negative"));
  EXPECT_THAT(Grid::Of(DType::kU8, Shape{0, 1L << 40, 1L << 40}),
              Fails(ErrorKind::kLayout, "limit"));
  EXPECT_THAT(Grid::Of(DType::kU8, Shape(33, 1)), Fails(ErrorKind::kLayout, "33 axes"));
  EXPECT_THAT(Grid::Of(DType::kF4, Shape{3}), Fails(ErrorKind::kLayout, "whole number of bytes"));
  EXPECT_THAT(ParseDType("C128"), Fails(ErrorKind::kLayout, "'C128'"));
  for (const DType dtype : AllDTypes()) EXPECT_EQ(Must(ParseDType(DTypeName(dtype))), dtype);
}

}  // namespace
}  // namespace tiepoint::testing
