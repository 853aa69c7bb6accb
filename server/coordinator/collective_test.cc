#include "server/coordinator/collective.h"

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/recording_outbox.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

using Code = absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::Optional;

class CollectiveTest : public ::testing::Test {
 protected:
  // On a new stream, with a timeout of 10 s.
  bool Arrive(int rank) {
    Arrival arrival{.outbox = ranks_[rank] = std::make_shared<RecordingOutbox>(), .tag = 7};
    arrival.request.mutable_save()->set_name("a");
    arrival.request.set_timeout_ms(10'000);
    return call_.Arrive(rank, arrival);
  }

  void Start() {
    for (int rank = 0; rank < 3; ++rank) EXPECT_EQ(Arrive(rank), rank == 2);
    EXPECT_EQ(call_.TakeArrivals().size(), 3);
  }

  std::vector<std::shared_ptr<RecordingOutbox>> ranks_{3};
  std::vector<SaveRecord> unstarted_;
  Collective call_{3, 7, [this](const SaveRecord& record) { unstarted_.push_back(record); }};
};

TEST_F(CollectiveTest, ARankThatArrivesAgainDoesNotCompleteIt) {
  EXPECT_FALSE(Arrive(0));
  EXPECT_FALSE(Arrive(0));
  EXPECT_FALSE(Arrive(2));
  const v1::SaveProgress progress = call_.Progress().value_or(v1::SaveProgress());
  EXPECT_THAT(progress.missing_ranks(), ElementsAre(1));
  EXPECT_TRUE(Arrive(1));
  EXPECT_FALSE(Arrive(1));
}

TEST_F(CollectiveTest, TheDeadlineRunsFromTheLastProgressAndNamesWhoIsMissing) {
  Arrive(0);
  EXPECT_FALSE(call_.Tick(absl::Seconds(9)));
  call_.NoteProgress();
  EXPECT_FALSE(call_.Tick(absl::Seconds(9)));
  // A rank that has arrived only repeats itself.
  call_.NoteUpload(0);
  EXPECT_TRUE(call_.Tick(absl::Seconds(2)));
  EXPECT_THAT(ranks_[0]->VerdictOf(7), Optional(Fails(Code::kDeadlineExceeded, "ranks 1, 2")));
  ASSERT_EQ(unstarted_.size(), 1);
  EXPECT_EQ(unstarted_[0].name, "a");
}

TEST_F(CollectiveTest, TheFirstVerdictStandsAndReachesLatecomers) {
  Arrive(0);
  call_.Fail(absl::AbortedError("first"));
  call_.Fail(absl::AbortedError("second"));
  EXPECT_THAT(call_.Finish({}), Fails(Code::kAborted, "first"));
  Arrive(1);
  for (const int rank : {0, 1})
    EXPECT_THAT(ranks_[rank]->VerdictOf(7), Optional(Fails(Code::kAborted, "first")));
  EXPECT_TRUE(call_.TakeArrivals().empty());
}

TEST_F(CollectiveTest, NoFailureStopsACommitThatHasBegun) {
  Start();
  ASSERT_OK(call_.Enter(v1::SaveProgress::PHASE_COMMITTING));
  call_.Fail(absl::AbortedError("rank 1 has died"));
  call_.Drop(absl::UnavailableError("stopping"));
  EXPECT_FALSE(call_.decided());
  EXPECT_OK(call_.Finish({}));
  EXPECT_EQ(ranks_[2]->VerdictOf(7), absl::OkStatus());
}

TEST_F(CollectiveTest, ADeadlineDuringTheCommitLeavesTheOutcomeUnknown) {
  Start();
  ASSERT_OK(call_.Enter(v1::SaveProgress::PHASE_COMMITTING));
  call_.NoteStorageTry(absl::UnavailableError("SlowDown"));
  EXPECT_TRUE(call_.Tick(absl::Seconds(11)));
  EXPECT_THAT(ranks_[0]->VerdictOf(7), Optional(Fails(ErrorKind::kOutcomeUnknown, "SlowDown")));
}

TEST_F(CollectiveTest, ADeadlineAfterTheCommitIsASuccess) {
  Start();
  ASSERT_OK(call_.Enter(v1::SaveProgress::PHASE_COMMITTING));
  call_.NoteCommitted({});
  EXPECT_FALSE(call_.Tick(absl::Seconds(11)));
  EXPECT_EQ(ranks_[0]->VerdictOf(7), absl::OkStatus());
}

TEST_F(CollectiveTest, ADroppedCallTellsNoRank) {
  Start();
  call_.Drop(absl::UnavailableError("stopping"));
  EXPECT_THAT(call_.Enter(v1::SaveProgress::PHASE_PLANNING), Fails(Code::kUnavailable));
  EXPECT_EQ(ranks_[0]->VerdictOf(7), std::nullopt);
}

TEST_F(CollectiveTest, ARankThatArrivesAgainGetsItsAssignmentAgain) {
  Start();
  v1::Assignment assignment;
  assignment.set_attempt("x");
  call_.Assign(1, assignment);
  Arrive(1);
  ASSERT_EQ(ranks_[1]->sent().size(), 1);
  EXPECT_EQ(ranks_[1]->sent()[0].assignment().attempt(), "x");
}

TEST_F(CollectiveTest, AnEarlierCoordinatorsVerdictCountsOnlyBeforeTheStart) {
  Start();
  call_.Adopt({});
  EXPECT_FALSE(call_.decided());
  Collective waiting(3, 7, nullptr);
  waiting.Adopt({});
  EXPECT_TRUE(waiting.decided());
}

}  // namespace
}  // namespace tiepoint::testing
