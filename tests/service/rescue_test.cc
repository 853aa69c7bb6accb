#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/random_id.h"
#include "client/memory/keeper_calls.h"
#include "gmock/gmock.h"
#include "keeper/job_host.h"
#include "keeper/keeper.h"
#include "snapshot/keeper_socket.h"
#include "tests/support/service_fixture.h"

namespace tiepoint::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr int kRanks = 3;

// The ranks, their keeper and their coordinator are all threads, so a sanitizer sees every one.
class RescueTest : public ServiceTest {
 protected:
  RescueTest() {
    const std::string address = "@tiepoint-test-" + RandomId();
    setenv("TIEPOINT_KEEPER", address.c_str(), /*replace=*/1);
    keeper_ =
        std::jthread([listener = Must(KeeperSocket::Listen(address))](const std::stop_token& stop) {
          RunKeeper(listener, /*is_detached=*/false, absl::Minutes(1),
                    [&] { return stop.stop_requested(); });
        });
  }

  struct Rank {
    // Odd steps are copied in the background.
    State At(int step) {
      EXPECT_OK(checkpointer->WaitCopied());
      value = (10 * step) + number;
      Memory memory(&value);
      memory.copy_later = step % 2 == 1;
      State state;
      state.model.Add("w", Tensor::Shard(DType::kI64, {kRanks}, {{number}, {1}}, memory));
      return state;
    }

    int number;
    int64_t value = 0;
    std::unique_ptr<Checkpointer> checkpointer;
  };

  void Train(const std::function<void(Rank&, Checkpointer&)>& work) {
    const std::string launch = RandomId();
    OnThreads(kRanks, [&](int number) {
      JobOptions options = job_options_;
      options.rank = number;
      options.world_size = kRanks;
      options.job_id = launch;
      options.rescue = true;
      Rank rank{.number = number, .checkpointer = Must(Checkpointer::Join(Target(), options))};
      work(rank, *rank.checkpointer);
      EXPECT_OK(rank.checkpointer->Close());
    });
  }

  void ExpectResumesAt(int step) {
    Train([&](Rank& rank, Checkpointer& checkpointer) {
      EXPECT_OK(checkpointer.Load("latest", rank.At(0)));
      EXPECT_EQ(rank.value, (10 * step) + rank.number);
    });
    EXPECT_THAT(TakeWarnings(), IsEmpty());
  }

  std::jthread keeper_;
};

TEST_F(RescueTest, TheLastSnapshotIsCommittedBesideSavesAndLateCopies) {
  job_options_.keep_last = 1;
  Train([](Rank& rank, Checkpointer& checkpointer) {
    EXPECT_OK(checkpointer.Prepare(64));
    for (int step = 1; step <= 20; ++step) {
      const std::string name = absl::StrCat("step-", step);
      EXPECT_FALSE(Must(checkpointer.ShouldSave(step)));
      EXPECT_OK(step % 3 == 0 ? checkpointer.SaveAsync(name, rank.At(step)).status()
                              : checkpointer.Snapshot(name, rank.At(step)));
    }
  });
  EXPECT_THAT(Listed(), ElementsAre("step-18", "step-20"));
  ExpectResumesAt(20);
}

TEST_F(RescueTest, ASnapshotThatOneRankHasSkippedLeavesTheOneBefore) {
  Train([](Rank& rank, Checkpointer& checkpointer) {
    EXPECT_OK(checkpointer.Snapshot("a", rank.At(1)));
    rank.number == 1 ? checkpointer.SkipSnapshot()
                     : checkpointer.Snapshot("b", rank.At(2)).IgnoreError();
  });
  ExpectResumesAt(1);
}

TEST_F(RescueTest, ALoadAndARollbackEachVoidTheSnapshot) {
  for (const bool rolls_back : {false, true}) {
    Train([&](Rank& rank, Checkpointer& checkpointer) {
      EXPECT_OK(checkpointer.Save("a", rank.At(1), {.overwrite = true}));
      EXPECT_OK(checkpointer.Snapshot("b", rank.At(9)));
      EXPECT_OK(rolls_back ? checkpointer.RollBack("a").status()
                           : checkpointer.Load("a", rank.At(0)).status());
    });
    ExpectResumesAt(1);
  }
}

TEST(KeeperAccessTest, EachCallNeedsATokenOfTheJob) {
  const auto host = Must(JobHost::Start({}, "127.0.0.1"));
  v1::Verdict alone;
  *alone.add_keepers() = host->keeper();
  ASSERT_OK(host->Meet(alone));
  const auto admits = [&](const std::string& token, auto method) {
    v1::Keeper keeper = host->keeper();
    keeper.clear_read_only_token();
    keeper.set_token(token);
    grpc::ClientContext context;
    const absl::Status status =
        CallKeeper(Must(ConnectToKeeper(keeper)), context, method, {}, absl::Minutes(1)).status();
    return !absl::IsUnauthenticated(status) && !absl::IsPermissionDenied(status);
  };
  const std::string others = Must(JobHost::Start({}, "127.0.0.1"))->keeper().token();
  const auto check = [&](bool only_reads, auto... methods) {
    for (const std::string& token : {std::string(), others})
      EXPECT_FALSE((admits(token, methods) || ...));
    EXPECT_EQ((admits(host->keeper().read_only_token(), methods) || ...), only_reads);
    EXPECT_TRUE((admits(host->keeper().token(), methods) && ...));
  };
  using Offer = v1::OfferService::Stub;
  using Parity = v1::ParityService::Stub;
  using Regroup = v1::RegroupService::Stub;
  check(true, &Offer::GetDirectory, &Offer::OpenBuffer, &Offer::ReadBuffer);
  check(false, &Offer::Scan, &Parity::Describe, &Parity::Expose, &Parity::Protect, &Parity::Settle,
        &Parity::Read, &Parity::Rebuild, &Regroup::Ping, &Regroup::BeginRound, &Regroup::Dismiss);
}

}  // namespace
}  // namespace tiepoint::testing
