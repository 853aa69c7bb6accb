#include <array>
#include <csignal>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/barrier.h"
#include "absl/time/clock.h"
#include "base/random_id.h"
#include "gmock/gmock.h"
#include "tests/support/process.h"
#include "tests/support/testing.h"
#include "tiepoint/client/checkpointer.h"

namespace tiepoint::testing {
namespace {

constexpr int kRanks = 3;

// The ranks are threads, and their keeper and their daemon are processes.
void RunJob(const std::string& target, JobOptions options,
            const std::function<void(int, Checkpointer&)>& work) {
  options.world_size = kRanks;
  options.job_id = RandomId();
  options.keeper_program = "server/tiepointd";
  std::vector<std::jthread> ranks;
  for (options.rank = 0; options.rank < kRanks; ++options.rank)
    ranks.emplace_back(
        [&, options] { work(options.rank, *Must(Checkpointer::Join(target, options))); });
}

State StateOf(int rank, int64_t& value, bool is_late) {
  Memory memory(&value);
  memory.copy_later = is_late;
  State state;
  state.model.Add("w", Tensor::Shard(DType::kI64, {kRanks}, {{rank}, {1}}, memory));
  return state;
}

TEST(PreemptionTest, TheLastSnapshotIsCommittedByAKeeperProcess) {
  const TempFolder root;
  const Daemon daemon(root.path());
  RunJob(daemon.Url("/run"), {.rescue = true}, [](int rank, Checkpointer& checkpointer) {
    EXPECT_OK(checkpointer.Prepare(64));
    int64_t value = 0;
    for (int step = 1; step <= 20; ++step) {
      value = (10 * step) + rank;
      const State state = StateOf(rank, value, /*is_late=*/step % 2 == 0);
      const std::string name = absl::StrCat("step-", step);
      EXPECT_OK(step % 3 == 0 ? checkpointer.SaveAsync(name, state, {.step = step}).status()
                              : checkpointer.Snapshot(name, state, {.step = step}));
      EXPECT_OK(checkpointer.WaitCopied());
    }
    EXPECT_OK(checkpointer.Close());
  });
  RunJob(daemon.Url("/run"), {}, [](int rank, Checkpointer& checkpointer) {
    int64_t value = 0;
    EXPECT_TRUE(Must(checkpointer.Load("latest", StateOf(rank, value, false))).info.rescued);
    EXPECT_EQ(value, 200 + rank);
  });
}

TEST(PreemptionTest, AStopIsAgreedOnAcrossARestartOfTheDaemon) {
  const TempFolder root;
  std::optional<Daemon> daemon(std::in_place, root.path());
  const std::string address = daemon->address();
  std::array<std::vector<int>, kRanks> chosen;
  absl::Barrier joined(kRanks);
  RunJob(daemon->Url("/run"), {.save_every_time = absl::Milliseconds(20)},
         [&](int rank, Checkpointer& checkpointer) {
           joined.Block();
           for (int step = 1; !checkpointer.ShouldStop(); ++step) {
             absl::SleepFor(absl::Milliseconds(1 + rank));
             if (rank == 2 && step == 50) {
               daemon.reset();
               checkpointer.RequestStop();
               daemon.emplace(root.path(), std::vector<std::string>{"--listen", address});
             }
             if (Must(checkpointer.ShouldSave(step))) chosen[rank].push_back(step);
           }
           EXPECT_OK(checkpointer.Latest());
           EXPECT_OK(checkpointer.Close());
         });
  EXPECT_THAT(chosen, ::testing::Each(chosen[0]));
  EXPECT_GE(chosen[0].back(), 50);
}

}  // namespace

}  // namespace tiepoint::testing
