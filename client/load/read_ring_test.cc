#include "client/load/read_ring.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "base/parallel.h"
#include "base/posix.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

constexpr int64_t kChunks = 200;
constexpr int64_t kSize = 64;

std::byte ByteAt(int64_t chunk, int64_t offset) {
  return static_cast<std::byte>((chunk * 7) + offset);
}

class ReadRingTest : public ::testing::Test {
 protected:
  void AddRank(const std::function<bool(int64_t)>& wants, absl::Duration patience) {
    ChunkNeeds& needs = needs_.emplace_back(kChunks, kSize);
    for (int64_t chunk = 0; chunk < kChunks; ++chunk) {
      const int64_t begin = random_.Between(0, kSize - 1);
      if (wants(chunk)) needs.needs.push_back({chunk, {begin, random_.Between(begin + 1, kSize)}});
    }
    rings_.push_back(std::make_unique<ReadRing>(memory_.bytes(), needs, patience));
  }

  // The first `count` ranks take all that they need, and check what they are given.
  void Run(size_t count) {
    std::vector<std::jthread> ranks;
    ranks.reserve(count);
    for (size_t rank = 0; rank < count; ++rank) {
      ranks.emplace_back([this, rank] {
        EXPECT_OK(ParallelFor(needs_[rank].needs.size(), 1 + static_cast<int>(rank),
                              [&](size_t need, int) { return Take(rank, need); }));
      });
    }
  }

  absl::Status Take(size_t rank, size_t need) {
    const ChunkNeeds::Need own = needs_[rank].needs[need];
    const auto read = [&](ByteRange range, std::span<std::byte> out) {
      ++shared_reads_;
      if (own.chunk == unreadable_) return absl::DataLossError("damaged");
      for (int64_t i = 0; i < range.size(); ++i) out[i] = ByteAt(own.chunk, range.begin + i);
      return absl::OkStatus();
    };
    return rings_[rank]->Use(need, read, [&](std::span<const std::byte> chunk) {
      own_reads_ += chunk.empty() ? 1 : 0;
      std::this_thread::yield();
      for (int64_t i = own.range.begin; i < own.range.end && !chunk.empty(); ++i) {
        if (chunk[i] != ByteAt(own.chunk, i)) return absl::DataLossError("a wrong byte");
      }
      return absl::OkStatus();
    });
  }

  static bool All(int64_t /*chunk*/) { return true; }

  // Far longer than the test may take, so that waiting it out is a failure.
  static constexpr absl::Duration kForEver = absl::Hours(1);
  Random random_;
  Mapping memory_ = Must(Mapping::Create(ReadRing::MemoryFor({kChunks, kSize})));
  std::deque<ChunkNeeds> needs_;
  std::vector<std::unique_ptr<ReadRing>> rings_;
  int64_t unreadable_ = -1;
  std::atomic<int> shared_reads_ = 0;
  std::atomic<int> own_reads_ = 0;
};

TEST_F(ReadRingTest, WhatAllNeedIsReadOnce) {
  for (int rank = 0; rank < 4; ++rank) AddRank(All, kForEver);
  Run(4);
  EXPECT_EQ(shared_reads_, kChunks);
  EXPECT_EQ(own_reads_, 0);
}

TEST_F(ReadRingTest, RanksWithAnyNeedsGetRightBytesAndNeverWaitForEachOtherInACircle) {
  for (int round = 0; round < 100 && !HasFailure(); ++round) {
    rings_.clear();
    needs_.clear();
    std::ranges::fill(memory_.bytes(), std::byte{});
    for (int rank = 0; rank < 4; ++rank) {
      const int64_t first = random_.Between(0, kChunks / 2);
      const auto rarity = static_cast<int>(random_.Between(1, 3));
      AddRank([&](int64_t chunk) { return chunk >= first && random_.OneIn(rarity); }, kForEver);
    }
    Run(4);
  }
  EXPECT_GT(shared_reads_, 0);
}

TEST_F(ReadRingTest, AfterAFailedReadEachRankReadsThatChunkForItself) {
  unreadable_ = 40;
  for (int rank = 0; rank < 3; ++rank) AddRank(All, kForEver);
  Run(3);
  EXPECT_EQ(own_reads_, 3);
}

TEST_F(ReadRingTest, ARankThatLeavesHoldsNobodyUp) {
  for (int rank = 0; rank < 3; ++rank) AddRank(All, kForEver);
  ASSERT_OK(Take(2, 0));
  rings_.pop_back();
  Run(2);
  EXPECT_EQ(own_reads_, 0);
}

TEST_F(ReadRingTest, AFrozenRankIsLeftBehindAndStillFindsItsChunks) {
  for (int rank = 0; rank < 2; ++rank) AddRank(All, absl::Milliseconds(20));
  Run(1);
  EXPECT_GT(own_reads_, kChunks / 2);
  for (size_t need = 0; need < kChunks; ++need) ASSERT_OK(Take(1, need));
}

TEST_F(ReadRingTest, ARankSharesAgainOnceASlowOneMoves) {
  for (int rank = 0; rank < 2; ++rank) AddRank(All, absl::Milliseconds(20));
  for (size_t rank = 0; rank < 2; ++rank) {
    for (size_t need = 0; need < 30; ++need) ASSERT_OK(Take(rank, need));
  }
  own_reads_ = 0;
  for (size_t need = 30; need < kChunks; ++need) {
    for (size_t rank = 0; rank < 2; ++rank) ASSERT_OK(Take(rank, need));
  }
  EXPECT_EQ(own_reads_, 0);
}

}  // namespace
}  // namespace tiepoint::testing
