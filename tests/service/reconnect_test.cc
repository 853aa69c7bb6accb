// Connections that break and coordinators that restart, at chosen moments.

#include <atomic>
#include <cerrno>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/faulty_storage.h"
#include "tests/support/proxy.h"
#include "tests/support/service_fixture.h"

namespace tiepoint::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Two ranks, each behind a proxy of its own.
class ReconnectTest : public ServiceTest, public ::testing::WithParamInterface<Transport> {
 protected:
  ReconnectTest() {
    server_options_.storage =
        WithHook(server_options_.storage, [this](std::string_view call, std::string_view path) {
          if (call == "lease" && path.starts_with("run/.tiepoint/leases")) ++attempts_;
          if (call == "rename" && path == "run/a" && on_commit_) return on_commit_();
          return absl::OkStatus();
        });
    Restart();
    for (int rank = 0; rank < 2; ++rank) {
      proxies_.push_back(std::make_unique<Proxy>(server_->address().port));
      job_.push_back(Must(Checkpointer::Join(
          "grpc://" + proxies_[rank]->address() + "/run",
          {.rank = rank, .world_size = 2, .connect = {absl::Seconds(60), GetParam()}})));
      ranks_[rank].Add(w_, {Chunk(w_.shape, 1, rank, 2)}, nullptr, [this, rank](int64_t offset) {
        if (on_access_ && rank == 1) on_access_(offset);
        return absl::OkStatus();
      });
    }
  }
  ~ReconnectTest() override {
    job_.clear();
    server_.reset();
  }

  void ExpectBothToSave(const std::string& name) {
    OnThreads(2, [&](int rank) { EXPECT_OK(job_[rank]->Save(name, ranks_[rank].state)); });
    ExpectStored(name, {w_});
  }

  // The commit happens, these ranks do not hear of it, and the coordinator is replaced.
  std::jthread LoseTheAnswer(const std::vector<int>& deaf, const absl::Status& commit,
                             bool restart) {
    on_commit_ = [this, deaf, commit] {
      if (committing_.HasBeenNotified()) return absl::OkStatus();
      for (const int rank : deaf) proxies_[rank]->DropAnswers(true);
      committing_.Notify();
      return commit;
    };
    return std::jthread([this, deaf, restart] {
      committing_.WaitForNotification();
      server_.reset();
      if (restart) Restart();
      for (const int rank : deaf) {
        proxies_[rank]->Cut();
        proxies_[rank]->DropAnswers(false);
      }
    });
  }

  const Whole w_ = Make("w", {200, 100});
  std::vector<Holding> ranks_{2};
  std::vector<std::unique_ptr<Proxy>> proxies_;
  std::vector<std::unique_ptr<Checkpointer>> job_;
  std::function<void(int64_t)> on_access_;
  std::function<absl::Status()> on_commit_;
  absl::Notification committing_;
  std::atomic<int> attempts_ = 0;
};

TEST_P(ReconnectTest, ConnectionsCutInMidStreamResumeWithinTheAttempt) {
  int cuts = 0;
  on_access_ = [&](int64_t offset) {
    if (offset < 10'000 * (cuts + 1)) return;
    ++cuts;
    for (const auto& proxy : proxies_) proxy->Cut();
  };
  ExpectBothToSave("a");
  EXPECT_EQ(cuts, 3);
  EXPECT_EQ(attempts_, 1);
}

TEST_P(ReconnectTest, ALinkThatBreaksAtEveryAnswerEndsAtTheDeadline) {
  on_access_ = [&](int64_t) { proxies_[1]->Cut(); };
  OnThreads(2, [&](int rank) {
    EXPECT_THAT(job_[rank]->Save("a", ranks_[rank].state, {.wait = {absl::Seconds(1)}}),
                Fails(Code::kDeadlineExceeded));
  });
  EXPECT_THAT(Listed(), IsEmpty());
}

TEST_P(ReconnectTest, ARankThatSkippedACallAndLostTheAnswerStaysInStep) {
  EXPECT_THAT(job_[0]->Save("alone", ranks_[0].state, {.wait = {absl::Milliseconds(100)}}),
              Fails(Code::kDeadlineExceeded));
  on_commit_ = [this] {
    proxies_[1]->Cut();
    return absl::OkStatus();
  };
  ExpectBothToSave("a");
  ExpectBothToSave("b");
}

TEST_P(ReconnectTest, AnIdleRankThatWasCutOffIsNotTakenForDead) {
  ExpectBothToSave("a");
  proxies_[1]->Cut();
  OnThreads(2, [&](int rank) {
    if (rank == 1) absl::SleepFor(server_options_.rank_grace + absl::Milliseconds(500));
    EXPECT_OK(job_[rank]->Save("b", ranks_[rank].state));
  });
}

TEST_P(ReconnectTest, ASaveIsTriedAgainWithTheNextCoordinator) {
  ExpectBothToSave("first");
  bool restarted = false;
  on_access_ = [&](int64_t offset) {
    if (offset > 10'000 && !std::exchange(restarted, true)) Restart();
  };
  ExpectBothToSave("a");
  EXPECT_EQ(attempts_, 3);
  ExpectBothToSave("b");
  ExpectNoLeftovers();
}

TEST_P(ReconnectTest, RanksThatLostTheAnswerLearnOfTheCommit) {
  const std::jthread saboteur = LoseTheAnswer({0, 1}, absl::OkStatus(), /*restart=*/true);
  ExpectBothToSave("a");
  EXPECT_EQ(attempts_, 1);
  ExpectBothToSave("b");
}

TEST_P(ReconnectTest, ARankThatLostTheAnswerLearnsItAlthoughTheOtherHasLeft) {
  const std::jthread saboteur = LoseTheAnswer({1}, absl::OkStatus(), /*restart=*/true);
  OnThreads(2, [&](int rank) {
    EXPECT_EQ(Must(job_[rank]->Save("a", ranks_[rank].state)).sequence, 1);
    EXPECT_OK(job_[rank]->Close());
  });
}

TEST_P(ReconnectTest, RanksThatLostTheNewsOfAFailureTryAgain) {
  const std::jthread saboteur =
      LoseTheAnswer({0, 1}, StorageError(EIO, "rename", "a"), /*restart=*/true);
  ExpectBothToSave("a");
  EXPECT_EQ(attempts_, 2);
}

TEST_P(ReconnectTest, AFailureThatOneRankHeardOfIsTheOthersVerdictToo) {
  const std::jthread saboteur =
      LoseTheAnswer({1}, StorageError(EIO, "rename", "a"), /*restart=*/true);
  OnThreads(2, [&](int rank) {
    const absl::Status status = job_[rank]->Save("a", ranks_[rank].state).status();
    EXPECT_THAT(status, rank == 0 ? ::testing::Matcher<absl::Status>(Fails(ErrorKind::kStorage))
                                  : Fails(Code::kAborted, "rank 0"));
  });
  EXPECT_THAT(Listed(), IsEmpty());
  ExpectBothToSave("a");
}

TEST_P(ReconnectTest, ARankThatCannotLearnTheOutcomeSaysSo) {
  const std::jthread saboteur = LoseTheAnswer({0, 1}, absl::OkStatus(), /*restart=*/false);
  OnThreads(2, [&](int rank) {
    EXPECT_THAT(job_[rank]->Save("a", ranks_[rank].state, {.wait = {absl::Seconds(1)}}),
                Fails(ErrorKind::kOutcomeUnknown, "'a'", "cannot reach the daemon"));
  });
}

TEST_P(ReconnectTest, ALoadOutlastsARestart) {
  ExpectBothToSave("a");
  std::atomic<bool> restarted = false;
  std::vector<Holding> loaded = Destinations(2);
  for (int rank = 0; rank < 2; ++rank) {
    loaded[rank].Add(w_, {Chunk(w_.shape, 0, rank, 2)}, nullptr, [&](int64_t) {
      if (!restarted.exchange(true)) Restart();
      return absl::OkStatus();
    });
  }
  OnThreads(2, [&](int rank) {
    EXPECT_OK(job_[rank]->Load("latest", loaded[rank].state));
    EXPECT_TRUE(loaded[rank].IsLoaded());
  });
  ExpectBothToSave("b");
  EXPECT_THAT(Listed(), ElementsAre("a", "b"));
}

INSTANTIATE_TEST_SUITE_P(Transports, ReconnectTest,
                         ::testing::Values(Transport::kAuto, Transport::kGrpc));

}  // namespace
}  // namespace tiepoint::testing
