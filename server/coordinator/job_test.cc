#include "server/coordinator/job.h"

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/writer/writer.h"
#include "store/folder/folder_storage.h"
#include "tests/support/recording_outbox.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

using Code = absl::StatusCode;
using ::testing::Optional;

// Two ranks whose calls are agreements. Time passes only by Tick.
class JobTest : public ::testing::Test {
 protected:
  JobTest() {
    for (const int rank : {0, 1}) EXPECT_EQ(Admit(JoinOf(rank)), absl::OkStatus());
  }
  ~JobTest() override {
    job_.Stop(absl::UnavailableError("stopping"));
    job_.AwaitEnd();
  }

  static v1::Join JoinOf(int rank) {
    v1::Join join;
    join.set_rank(rank);
    join.set_world_size(2);
    return join;
  }

  std::optional<absl::Status> Admit(const v1::Join& join) {
    return job_.Admit(join, ranks_[join.rank()] = std::make_shared<RecordingOutbox>());
  }

  // The rank's stream breaks, and it comes back having ended `finished` calls.
  void Reconnect(int rank, uint64_t finished) {
    v1::Join join = JoinOf(rank);
    join.mutable_resume()->set_job(ranks_[rank]->sent().front().joined().job());
    join.mutable_resume()->set_finished(finished);
    job_.Disconnect(rank, ranks_[rank].get());
    EXPECT_EQ(Admit(join), absl::OkStatus());
  }

  void Arrive(int rank, uint64_t call, const std::string& topic) {
    v1::AttendRequest request;
    request.set_call(call);
    request.mutable_arrive()->set_timeout_ms(10'000);
    request.mutable_arrive()->mutable_agree()->set_topic(topic);
    EXPECT_OK(job_.Receive(rank, ranks_[rank].get(), request));
  }

  absl::Status AwaitVerdict(int rank, uint64_t call) const {
    Eventually([&] { return ranks_[rank]->VerdictOf(call).has_value(); });
    return ranks_[rank]->VerdictOf(call).value_or(absl::InternalError("no verdict"));
  }

  const TempFolder root_;
  const ServerOptions options_{.storage = Must(OpenFolderStorage(root_.path()))};
  Writer writer_{options_, nullptr};
  WriterRegistry registry_{options_, writer_};
  std::atomic<int> saves_ = 0;
  std::vector<std::shared_ptr<RecordingOutbox>> ranks_{2};
  Job job_{options_, JoinOf(0),
           std::make_unique<CollectiveRunner>(options_, registry_, saves_,
                                              Catalogue(options_.storage, "")),
           std::make_shared<JobWarnings>(false)};
};

TEST_F(JobTest, ACallEndsOnceAllRanksHaveMadeIt) {
  Arrive(0, 1, "a");
  EXPECT_EQ(ranks_[0]->VerdictOf(1), std::nullopt);
  Arrive(1, 1, "a");
  for (const int rank : {0, 1}) EXPECT_OK(AwaitVerdict(rank, 1));
}

TEST_F(JobTest, ARankThatSkippedAFailedCallIsInStepForTheNext) {
  Arrive(0, 1, "a");
  job_.Tick(absl::Seconds(11));
  EXPECT_THAT(AwaitVerdict(0, 1), Fails(Code::kDeadlineExceeded, "rank 1"));
  Arrive(1, 1, "b");
  Arrive(0, 2, "b");
  EXPECT_OK(AwaitVerdict(0, 2));
  EXPECT_OK(AwaitVerdict(1, 1));
}

TEST_F(JobTest, ARankIsDeadOnlyAfterItsGrace) {
  Arrive(0, 1, "a");
  job_.Disconnect(1, ranks_[1].get());
  job_.Tick(options_.rank_grace);
  EXPECT_EQ(ranks_[0]->VerdictOf(1), std::nullopt);
  job_.Tick(absl::Milliseconds(1));
  EXPECT_THAT(ranks_[0]->VerdictOf(1), Optional(Fails(Code::kAborted, "rank 1 has died")));
}

TEST_F(JobTest, ARankThatComesBackGoesOnAndItsOldStreamIsIgnored) {
  const auto old = ranks_[1];
  Arrive(0, 1, "a");
  Reconnect(1, 0);
  job_.Disconnect(1, old.get());
  job_.Tick(2 * options_.rank_grace);
  EXPECT_THAT(job_.Receive(1, old.get(), {}), Fails(Code::kUnavailable));
  Arrive(1, 1, "a");
  EXPECT_OK(AwaitVerdict(0, 1));
}

TEST_F(JobTest, ACallThatARankGaveUpWhileAwayFailsForTheOthers) {
  Arrive(0, 1, "a");
  Reconnect(1, 1);
  EXPECT_THAT(ranks_[0]->VerdictOf(1), Optional(Fails(Code::kAborted, "rank 1 gave")));
}

TEST_F(JobTest, NobodyWaitsForARankThatHasLeft) {
  v1::AttendRequest leave;
  leave.mutable_leave();
  ASSERT_OK(job_.Receive(1, ranks_[1].get(), leave));
  Arrive(0, 1, "a");
  EXPECT_THAT(ranks_[0]->VerdictOf(1), Optional(Fails(Code::kDeadlineExceeded, "has left")));
  ASSERT_OK(job_.Receive(0, ranks_[0].get(), leave));
  EXPECT_TRUE(Eventually([&] { return job_.ended(); }));
}

TEST_F(JobTest, ANewRankOfAFullJobBelongsToTheNextLaunch) {
  EXPECT_EQ(job_.Admit(JoinOf(1), std::make_shared<RecordingOutbox>()), std::nullopt);
}

TEST_F(JobTest, WhileDrainingOnlyACallThatHasBegunIsAnswered) {
  Arrive(0, 1, "a");
  job_.Drain();
  Arrive(1, 1, "a");
  EXPECT_OK(AwaitVerdict(1, 1));
  Arrive(0, 2, "b");
  job_.Tick(absl::Seconds(11));
  EXPECT_EQ(ranks_[0]->VerdictOf(2), std::nullopt);
}

}  // namespace
}  // namespace tiepoint::testing
