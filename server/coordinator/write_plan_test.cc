#include "server/coordinator/write_plan.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/writer/share_windows.h"
#include "shard/plan/declaration.h"
#include "tests/support/naive.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

constexpr WindowSizes kFolder{.largest = 4 << 20, .step = 64 << 10};
constexpr WindowSizes kObjects{.largest = 8 << 20, .step = 8 << 20};

// One rank for each entry of `rank_hosts`. No memory is read, so tensors may be large.
WritePlan PlanFor(const std::function<void(int, StateDict&)>& hold,
                  const std::vector<std::string>& rank_hosts,
                  const std::vector<std::string>& writer_hosts, WindowSizes sizes = kFolder,
                  int64_t max_file_size = 5'000'000'000) {
  std::vector<std::string> layouts;
  for (int rank = 0; rank < std::ssize(rank_hosts); ++rank) {
    State state;
    hold(rank, state.model);
    layouts.push_back(Must(Declaration::Of(state)).layout);
  }
  MergePlan merge =
      Must(MergePlan::Of(std::vector<std::string_view>(layouts.begin(), layouts.end())));
  FilePlan files = Must(FilePlan::Of(merge, max_file_size));
  return {std::make_shared<SavePlan>(std::move(merge), std::move(files)), sizes,
          Hosts(writer_hosts, rank_hosts)};
}

void Hold(StateDict& dict, const std::string& name, const Shape& shape, std::vector<Piece> pieces) {
  for (Piece& piece : pieces)
    piece.memory = Memory(std::make_shared<HookedMemory>(nullptr, nullptr));
  dict.Add(name, {.dtype = DType::kU8, .shape = shape, .pieces = std::move(pieces)});
}

ShareWindows Derive(const WritePlan& plan, const WritePlan::Share& share) {
  v1::Share told;
  told.set_windows(share.windows.count);
  return Must(ShareWindows::Of(told, share.plan, plan.sizes().largest));
}

// As all writers derive them, in the files' order.
std::vector<PlacedWindow> WindowsOf(const WritePlan& plan) {
  std::vector<PlacedWindow> windows;
  for (const WritePlan::Share& share : plan.shares()) {
    const ShareWindows derived = Derive(plan, share);
    WindowTally tally;
    for (const WindowPlan& window : derived.windows()) {
      windows.push_back({share.files[window.file], share.writer, window.range});
      tally.Add(windows.back().file, window.range);
      const PlannedFile& file = plan.plan().files.files[windows.back().file];
      EXPECT_EQ(derived.files()[window.file].path, file.path);
      EXPECT_EQ(derived.files()[window.file].size, file.size);
    }
    EXPECT_EQ(tally, share.windows);
  }
  std::ranges::sort(windows, {},
                    [](const auto& one) { return std::pair(one.file, one.range.begin); });
  return windows;
}

// Calls visit(share, rank, bytes) for each slice that the writers will ask for.
void ForEachSlice(const WritePlan& plan, const std::function<void(int, int, int64_t)>& visit) {
  for (int share = 0; share < std::ssize(plan.shares()); ++share) {
    const ShareWindows derived = Derive(plan, plan.shares()[share]);
    for (const WindowPlan& window : derived.windows()) {
      for (int tensor = window.first_tensor; tensor < window.end_tensor; ++tensor) {
        const ShareWindows::Segment segment = derived.SegmentOf(window, tensor);
        derived.ForEachSlice(window, segment, [&](int rank, int, const Runs& runs) {
          visit(share, rank, runs.Packed(segment.in_tensor).size());
        });
      }
    }
  }
}

class FourHostsTest : public ::testing::Test {
 protected:
  // Gives each of 8 ranks, two on a host, these pieces of each of 12 matrices.
  WritePlan Plan(const std::function<std::vector<Piece>(int)>& pieces,
                 WindowSizes sizes = kFolder) {
    const auto hold = [&](int rank, StateDict& dict) {
      for (int i = 0; i < 12; ++i) Hold(dict, absl::StrCat("w", i), shape_, pieces(rank));
    };
    return PlanFor(hold, {"a", "a", "b", "b", "c", "c", "d", "d"}, {"a", "b", "c", "d"}, sizes);
  }

  // Expects this part of the bytes at most to change hosts, and the writers to have equal work.
  static void ExpectCrossing(const WritePlan& plan, double most) {
    double crossing = 0;
    double all = 0;
    std::vector<double> totals(4);
    ForEachSlice(plan, [&](int share, int rank, int64_t size) {
      const int writer = plan.shares()[share].writer;
      const auto bytes = static_cast<double>(size);
      all += bytes;
      totals[writer] += bytes;
      crossing += writer == rank / 2 ? 0 : bytes;
    });
    EXPECT_LE(crossing / all, most);
    for (const double total : totals) EXPECT_NEAR(total / all, 0.25, 0.03);
  }

  Shape shape_ = {8200, 8200};
};

TEST_F(FourHostsTest, RowsStayOnTheirHost) {
  ExpectCrossing(Plan([&](int rank) { return std::vector<Piece>{{Chunk(shape_, 0, rank, 8)}}; }),
                 0.01);
}

TEST_F(FourHostsTest, ReplicatedShardsStayOnOneOfTheirHosts) {
  ExpectCrossing(
      Plan([&](int rank) { return std::vector<Piece>{{Chunk(shape_, 0, rank % 4, 4)}}; }), 0.01);
}

TEST_F(FourHostsTest, ColumnsWithinAHostStay) {
  const auto pieces = [&](int rank) {
    Box box = Chunk(shape_, 0, rank / 2, 4);
    box.size[1] /= 2;
    box.offset[1] = rank % 2 * box.size[1];
    return std::vector<Piece>{{box}};
  };
  ExpectCrossing(Plan(pieces), 0.01);
}

TEST_F(FourHostsTest, FlatRangesStay) {
  const auto pieces = [&](int rank) {
    const auto cut = [&](int at) { return at % 8 == 0 ? 0 : 1234; };
    const int64_t each = Count(shape_) / 8;
    const FlatRange range{(rank * each) + cut(rank), ((rank + 1) * each) + cut(rank + 1)};
    return std::vector<Piece>{{.box = All(shape_), .flat = range}};
  };
  ExpectCrossing(Plan(pieces), 0.01);
}

TEST_F(FourHostsTest, ColumnsAcrossHostsAreSharedEvenly) {
  ExpectCrossing(Plan([&](int rank) { return std::vector<Piece>{{Chunk(shape_, 1, rank, 8)}}; }),
                 0.76);
}

TEST_F(FourHostsTest, WideColumnsMakeNoTinyWindows) {
  shape_ = {200, 320'000};
  const WritePlan plan =
      Plan([&](int rank) { return std::vector<Piece>{{Chunk(shape_, 1, rank, 8)}}; });
  EXPECT_LE(std::ssize(WindowsOf(plan)), (12 * Count(shape_) / kFolder.largest) + 2);
}

TEST(WritePlanTest, EachWriterIsSampledInEachFileThatItShares) {
  const Shape shape = {2, 16 << 20};
  const auto hold = [&](int rank, StateDict& dict) {
    for (int i = 0; i < 5; ++i) Hold(dict, absl::StrCat(i), shape, {{Chunk(shape, 0, rank, 2)}});
  };
  const WritePlan plan = PlanFor(hold, {"a", "b"}, {"a", "b"}, kFolder, 1);
  for (const WritePlan::Share& share : plan.shares()) {
    std::set<int> files;
    for (const WritePlan::Sample& sample : share.samples) files.insert(sample.file);
    EXPECT_EQ(files.size(), 5);
  }
}

TEST_F(FourHostsTest, AnObjectsPartGoesToTheHostWithMostOfIt) {
  shape_ = {11'600, 11'600};
  const WritePlan plan =
      Plan([&](int rank) { return std::vector<Piece>{{Chunk(shape_, 0, rank, 8)}}; }, kObjects);
  ExpectCrossing(plan, 0.1);
  for (const auto windows = WindowsOf(plan); const PlacedWindow& window : windows) {
    EXPECT_TRUE(window.range.size() == kObjects.largest || &window == &windows.back());
  }
}

TEST_F(FourHostsTest, NoTwoHostsShareABlockThatIsLargerThanAWindow) {
  constexpr WindowSizes kLargeBlocks{.largest = 4 << 20, .step = 16 << 20};
  for (const int axis : {0, 1}) {
    const WritePlan plan = Plan(
        [&](int rank) { return std::vector<Piece>{{Chunk(shape_, axis, rank, 8)}}; }, kLargeBlocks);
    EXPECT_EQ(plan.shares().size(), 4);
    for (int writer = 0; const PlacedWindow& window : WindowsOf(plan)) {
      if (std::exchange(writer, window.writer) == window.writer) continue;
      EXPECT_EQ(window.range.begin % kLargeBlocks.step, 0);
    }
  }
}

TEST(WritePlanTest, EachWriterBeginsAtAnotherFileAndFinishesOneBeforeTheNext) {
  const Shape shape = {4, 16 << 20};
  const auto hold = [&](int rank, StateDict& dict) {
    for (int i = 0; i < 40; ++i) Hold(dict, absl::StrCat(i), shape, {{Chunk(shape, 0, rank, 4)}});
  };
  const std::vector<std::string> hosts = {"a", "b", "c", "d"};
  const WritePlan plan = PlanFor(hold, hosts, hosts, kFolder, 1);
  ASSERT_EQ(plan.shares().size(), 4);
  for (const WritePlan::Share& share : plan.shares()) {
    std::vector<int> files;
    for (const ShareWindows derived = Derive(plan, share);
         const WindowPlan& window : derived.windows()) {
      const int file = share.files[window.file];
      if (files.empty() || files.back() != file) files.push_back(file);
    }
    ASSERT_EQ(files.size(), 40);
    EXPECT_EQ(files.front(), share.writer * 10);
  }
}

TEST(WritePlanTest, AWriterTakesItsRanksInTurn) {
  const Shape shape = {8, 64 << 20};
  const WritePlan plan = PlanFor(
      [&](int rank, StateDict& dict) { Hold(dict, "w", shape, {{Chunk(shape, 0, rank, 8)}}); },
      std::vector<std::string>(8, "a"), {"a"});
  const std::vector<WindowPlan> windows = Derive(plan, plan.shares()[0]).windows();
  for (size_t first = 0; first + 8 < windows.size(); first += 8) {
    std::set<int> ranks;
    for (size_t i = first; i < first + 8; ++i) ranks.insert(windows[i].lead_rank);
    EXPECT_EQ(ranks.size(), 8) << first;
  }
}

TEST(WritePlanTest, EveryHostOfManyWrites) {
  std::vector<std::string> hosts(200);
  for (int host = 0; host < 200; ++host) hosts[host] = absl::StrCat(host);
  const Shape shape = {200, 16 << 20};
  const WritePlan plan = PlanFor(
      [&](int rank, StateDict& dict) { Hold(dict, "w", shape, {{Chunk(shape, 0, rank, 200)}}); },
      hosts, hosts);
  EXPECT_EQ(plan.shares().size(), 200);
}

TEST(WritePlanTest, ReplicasComeFromTheWritersOwnHost) {
  const Shape shape = {64 << 20};
  const WritePlan plan =
      PlanFor([&](int, StateDict& dict) { Hold(dict, "w", shape, {{All(shape)}}); },
              {"y", "y", "x", "z"}, {"x", "y", "elsewhere"});
  ASSERT_EQ(plan.shares().size(), 3);
  std::vector<std::set<int>> sources(3);
  ForEachSlice(plan, [&](int share, int rank, int64_t) { sources[share].insert(rank); });
  EXPECT_THAT(sources[0], ::testing::ElementsAre(2));
  EXPECT_THAT(sources[1], ::testing::ElementsAre(0, 1));
  EXPECT_GT(sources[2].size(), 1);
}

TEST(WritePlanTest, AWritersPlanHasNoNameAndDoesNotGrowWithTheOtherHosts) {
  const auto largest_plan = [](int ranks) {
    std::vector<std::string> hosts(ranks);
    for (int host = 0; host < ranks; ++host) hosts[host] = absl::StrCat(host);
    const Shape shape = {ranks, 1 << 20};
    const auto hold = [&](int rank, StateDict& dict) {
      for (int i = 0; i < 50; ++i)
        Hold(dict, absl::StrCat("layer", i), shape, {{Chunk(shape, 0, rank, ranks)}});
    };
    const WritePlan plan = PlanFor(hold, hosts, hosts, kFolder, int64_t{1} << 40);
    size_t largest = 0;
    // The first writes the header.
    for (const WritePlan::Share& share : std::span(plan.shares()).subspan(1)) {
      EXPECT_THAT(share.plan, ::testing::Not(::testing::HasSubstr("layer")));
      largest = std::max(largest, share.plan.size());
    }
    return largest;
  };
  EXPECT_LT(largest_plan(128), largest_plan(8) * 5 / 4);
}

TEST(WritePlanTest, ADamagedPlanIsRefusedOrFillsItsWindows) {
  const Shape shape = {7, 300};
  const auto hold = [&](int rank, StateDict& dict) {
    for (const int axis : {0, 1})
      Hold(dict, absl::StrCat(axis), shape, {{Chunk(shape, axis, rank, 3)}});
  };
  const WritePlan plan = PlanFor(hold, {"a", "a", "a"}, {"a"}, {1024, 1024});
  v1::Share told;
  told.set_windows(plan.shares()[0].windows.count);
  Random random;
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string text = plan.shares()[0].plan;
    // Most of it is the header.
    const int64_t at = random.Between(0, 150);
    text[random.OneIn(4) ? text.size() - 1 - (at % 60) : at] = random.Bytes(1)[0];
    const absl::StatusOr<ShareWindows> derived = ShareWindows::Of(told, text, 1024);
    refused += derived.ok() ? 0 : 1;
    for (size_t i = 0; derived.ok() && i < derived->windows().size(); ++i) {
      const WindowPlan& window = derived->windows()[i];
      int64_t bytes = std::ssize(derived->HeaderOf(window));
      for (int tensor = window.first_tensor; tensor < window.end_tensor; ++tensor)
        bytes += derived->SegmentOf(window, tensor).in_tensor.size();
      ASSERT_EQ(bytes, window.range.size());
    }
  }
  EXPECT_GT(refused, 500);
}

// Each file is cut whole, on steps, and each window is in one share.
void ExpectTiled(const WritePlan& plan, WindowSizes sizes) {
  const std::vector<PlannedFile>& files = plan.plan().files.files;
  std::vector<int64_t> ends(files.size());
  for (const PlacedWindow& window : WindowsOf(plan)) {
    EXPECT_EQ(window.range.begin, std::exchange(ends[window.file], window.range.end));
    EXPECT_EQ(window.range.begin % sizes.step, 0);
    EXPECT_LE(window.range.size(), sizes.largest);
    const bool is_last = window.range.end == files[window.file].size;
    EXPECT_TRUE(is_last || sizes.step < sizes.largest || window.range.size() == sizes.largest);
  }
  for (size_t file = 0; file < files.size(); ++file) EXPECT_EQ(ends[file], files[file].size);
}

TEST(WritePlanTest, RandomShardingsOnRandomHostsAreAskedForExactlyOnce) {
  Random random;
  const auto random_hosts = [&](int64_t most) {
    std::vector<std::string> hosts(random.Between(1, most));
    for (std::string& host : hosts) host = absl::StrCat(random.Between(0, 4));
    return hosts;
  };
  for (int round = 0; round < 300 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    const std::vector<std::string> rank_hosts = random_hosts(8);
    std::vector<StateDict> dicts(rank_hosts.size());
    int64_t bytes = 0;
    for (int64_t number = random.Between(1, 5); number > 0; --number) {
      Shape shape(random.Between(0, 3));
      for (int64_t& length : shape) length = random.Between(0, shape.size() == 3 ? 40 : 300);
      bytes += Count(shape);
      std::vector<std::vector<Piece>> held(dicts.size());
      for (const Piece& piece : CutAtRandom(random, shape)) {
        for (int64_t copies = random.OneIn(4) ? 3 : 1; copies > 0; --copies)
          held[random.Between(0, std::ssize(held) - 1)].push_back(piece);
      }
      for (size_t rank = 0; rank < held.size(); ++rank)
        Hold(dicts[rank], absl::StrCat("t", number), shape, held[rank]);
    }
    const int64_t step = 64 << random.Between(0, 4);
    const WindowSizes sizes{.largest = step * random.Between(1, 4), .step = step};
    const WritePlan plan = PlanFor([&](int rank, StateDict& dict) { dict = dicts[rank]; },
                                   rank_hosts, random_hosts(6), sizes, random.Between(1, 100'000));
    ExpectTiled(plan, sizes);
    ForEachSlice(plan, [&](int share, int rank, int64_t size) {
      bytes -= size;
      EXPECT_THAT(plan.SharesOf(rank), ::testing::Contains(share));
    });
    EXPECT_EQ(bytes, 0);
  }
}

}  // namespace
}  // namespace tiepoint::testing
