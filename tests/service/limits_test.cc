// Input past the stated limits, and jobs that compete for room.

#include "shard/limits.h"

#include <atomic>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/notification.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/service_fixture.h"

namespace tiepoint::testing {
namespace {

class LimitsTest : public ServiceTest {
 protected:
  // Starts jobs whose one rank hangs in mid-save until `release_`.
  void Jam(int jobs) {
    for (int job = 0; job < jobs; ++job) {
      threads_.emplace_back([this, job] {
        std::vector<Holding> ranks(1);
        ranks[0].Add(w_, {All(w_.shape)}, nullptr, [this](int64_t) {
          ++stuck_;
          release_.WaitForNotification();
          return absl::OkStatus();
        });
        EXPECT_OK(Save("stuck" + std::to_string(job), ranks));
      });
      ASSERT_TRUE(Eventually([&] { return stuck_ == job + 1; }));
    }
  }
  void TearDown() override { release_.Notify(); }

  const Whole w_ = Make("w", {40'000});
  absl::Notification release_;
  std::atomic<int> stuck_ = 0;
  std::vector<std::jthread> threads_;
};

TEST_F(LimitsTest, StuckJobsLeaveWindowsForAnother) {
  server_options_.windows_per_save = 14;
  server_options_.memory = 32 * 2 * server_options_.window_size;
  Restart();
  Jam(15);
  EXPECT_OK(SaveWhole("free", {w_}, {.wait = {absl::Seconds(20)}}));
}

TEST_F(LimitsTest, SavesAndJobsPastTheirLimitsAreRefusedAtOnce) {
  server_options_.max_saves = 2;
  server_options_.max_jobs = 3;
  Restart();
  Jam(2);
  const auto third = Must(Checkpointer::Join(Target()));
  EXPECT_THAT(third->Save("a", {}), Fails(Code::kResourceExhausted, "2 saves at once"));
  EXPECT_THAT(Checkpointer::Join(Target()), Fails(Code::kResourceExhausted, "3 jobs"));
}

TEST_F(LimitsTest, WhatIsTooLargeIsRefusedByName) {
  EXPECT_THAT(Checkpointer::Join(Target(), {.world_size = kMaxWorldSize + 1}),
              Fails(Code::kInvalidArgument, "1048576"));
  EXPECT_THAT(Checkpointer::Join(Target(), {.job_id = std::string(2000, 'j')}),
              Fails(Code::kResourceExhausted, "job id"));
  const auto checkpointer = Must(Checkpointer::Join(Target()));
  const auto save = [&](const State& state) { return checkpointer->Save("a", state).status(); };
  const auto one = [](const std::string& name, const Shape& shape) {
    State state;
    state.model.Add(name, {DType::kU8, shape});
    return state;
  };
  EXPECT_THAT(save(one(std::string(5000, 'n'), {0})), Fails(Code::kResourceExhausted, "4096"));
  EXPECT_THAT(save(one("w", Shape(33, 1))), Fails(ErrorKind::kLayout, "33 axes"));
  EXPECT_THAT(save(one("w", {1 << 30, 1 << 30})), Fails(ErrorKind::kLayout, "more elements"));

  State nested;
  for (int depth = 0; depth < 70; ++depth) nested.values = Value::Dict({{"k", nested.values}});
  EXPECT_THAT(save(nested), Fails(Code::kResourceExhausted, "nests deeper"));
  State attached;
  for (int file = 0; file < 9000; ++file) attached.files[std::to_string(file)];
  EXPECT_THAT(save(attached), Fails(Code::kResourceExhausted, "8192"));

  // A petabyte of one repeated byte.
  const char byte = 0;
  State huge = one("w", {int64_t{1} << 50});
  huge.model.tensors[0].second.pieces.push_back({All({int64_t{1} << 50}), &byte, {0}});
  EXPECT_THAT(save(huge), Fails(Code::kResourceExhausted, "the checkpoint would take"));
  EXPECT_OK(save({}));
}

}  // namespace
}  // namespace tiepoint::testing
