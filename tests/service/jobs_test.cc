// Ranks that are missing, misnumbered or out of step, and jobs side by side.

#include <atomic>
#include <latch>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/notification.h"
#include "store/folder/folder_storage.h"
#include "tests/support/service_fixture.h"

namespace tiepoint::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

class JobsTest : public ServiceTest {
 protected:
  // Joins and saves, each rank on a thread, and returns each one's first failure.
  std::vector<absl::Status> Launch(const std::string& target, std::vector<JobOptions> ranks) {
    std::vector<absl::Status> results(ranks.size());
    OnThreads(static_cast<int>(ranks.size()), [&](int i) {
      const auto checkpointer = Checkpointer::Join(target, ranks[i]);
      results[i] =
          checkpointer.ok() ? (*checkpointer)->Save("a", {}).status() : checkpointer.status();
    });
    return results;
  }

  // An address at which nothing listens.
  std::string FreeAddress() {
    const std::string address = server_->address().ToString();
    server_.reset();
    return address;
  }
};

TEST_F(JobsTest, TheDeadlineNamesTheMissingRanksAndTheJobGoesOn) {
  absl::Notification timed_out;
  RunJob(3, [&](int rank, Checkpointer& checkpointer) {
    if (rank == 0) {
      EXPECT_THAT(checkpointer.Save("alone", {}, {.wait = {absl::Milliseconds(300)}}),
                  Fails(Code::kDeadlineExceeded, "ranks 1, 2", "'alone'"));
      timed_out.Notify();
    }
    timed_out.WaitForNotification();
    // Rank 1 comes late and hears the same. Rank 2 never makes that call.
    if (rank == 1) {
      EXPECT_THAT(checkpointer.Save("alone", {}), Fails(Code::kDeadlineExceeded, "ranks 1, 2"));
    }
    EXPECT_OK(checkpointer.Save("together", {}));
  });
  EXPECT_THAT(Listed(), ElementsAre("together"));
}

TEST_F(JobsTest, ARankThatNeverJoinsIsNamedAndDoesNotDelayTheRestart) {
  const ConnectOptions brief{absl::Milliseconds(500)};
  EXPECT_THAT(Launch(Target(), {{.rank = 0, .world_size = 3, .connect = brief}}),
              ElementsAre(Fails(Code::kDeadlineExceeded, "ranks 1, 2")));
  EXPECT_THAT(Launch(Target(), {{2, 3}, {1, 3}, {0, 3}}), ::testing::Each(absl::OkStatus()));
}

TEST_F(JobsTest, ARankThatHasLeftIsNotWaitedFor) {
  RunJob(2, [&](int rank, Checkpointer& checkpointer) {
    if (rank == 1) return;
    EXPECT_THAT(checkpointer.Save("a", {}), Fails(Code::kDeadlineExceeded, "rank 1 has left"));
  });
}

TEST_F(JobsTest, RanksMustAgreeOnNameStepAndOptions) {
  RunJob(3, [&](int rank, Checkpointer& checkpointer) {
    EXPECT_THAT(checkpointer.Save(rank == 0 ? "a" : "b", {}),
                Fails(ErrorKind::kMismatch, "save 'a' on rank 0", "save 'b' on ranks 1, 2"));
    EXPECT_THAT(checkpointer.Save("a", {}, {.step = rank / 2}),
                Fails(ErrorKind::kMismatch, "step", "1 on rank 2"));
    EXPECT_THAT(checkpointer.Save("a", {}, {.overwrite = rank == 1}),
                Fails(ErrorKind::kMismatch, "overwrite=true"));
    const Info info =
        Must(checkpointer.Save("c", {}, {.metrics = {{"loss", rank}, {std::to_string(rank), 1}}}));
    EXPECT_EQ(info.metrics,
              (std::map<std::string, double>{{"0", 1}, {"1", 1}, {"2", 1}, {"loss", 0}}));
  });
  EXPECT_THAT(Listed(), ElementsAre("c"));
}

TEST_F(JobsTest, ARankGivenTwiceFailsAll) {
  const auto first = Must(Checkpointer::Join(Target(), {0, 3}));
  const auto names_it = Fails(Code::kInvalidArgument, "rank 0 was given twice");
  EXPECT_THAT(Checkpointer::Join(Target(), {0, 3}), names_it);
  EXPECT_THAT(Checkpointer::Join(Target(), {2, 3}), names_it);
  EXPECT_THAT(first->Save("a", {}), names_it);
  EXPECT_THAT(Listed(), IsEmpty());
}

TEST_F(JobsTest, ClashingWorldSizesFailAll) {
  EXPECT_THAT(Launch(Target(), {{0, 3}, {1, 4}, {2, 3}}),
              ::testing::Each(
                  Fails(Code::kInvalidArgument, "disagree on the world size", "says 4", "says 3")));
  EXPECT_THAT(Checkpointer::Join(Target(), {3, 3}), Fails(Code::kInvalidArgument, "no rank 3"));
}

TEST_F(JobsTest, AnUnreachableDaemonIsNamed) {
  const std::string address = FreeAddress();
  EXPECT_THAT(Launch("grpc://" + address + "/run", {{0, 2}, {1, 2}}),
              ::testing::Each(Fails(Code::kUnavailable, "cannot reach the daemon at " + address)));
}

TEST_F(JobsTest, ARankThatCannotPrepareFailsTheOthersAtOnce) {
  RunJob(3, [&](int rank, Checkpointer& checkpointer) {
    if (rank == 1) {
      checkpointer.Abandon(LayoutError("out of luck"));
    } else {
      EXPECT_THAT(checkpointer.Save("a", {}), Fails(ErrorKind::kLayout, "rank 1: out of luck"));
    }
    EXPECT_OK(checkpointer.Save("a", {}));
  });
}

TEST_F(JobsTest, MemoryThatFailsInMidSaveFailsEveryRank) {
  const Whole w = Make("w", {20000});
  std::vector<Holding> ranks(2);
  ranks[0].Add(w, Rows(w.shape, 0, 10000));
  ranks[1].Add(w, {Rows(w.shape, 10000, 20000)}, nullptr, [](int64_t offset) {
    return offset < 20000 ? absl::OkStatus() : absl::InternalError("the device fell off");
  });
  ExpectRefused(ranks, Fails(Code::kInternal, "rank 1: the device fell off"));
}

TEST_F(JobsTest, AStuckJobHoldsUpNoOtherAndIsNamedAtItsDeadline) {
  const Whole w = Make("w", {20000});
  absl::Notification stuck;
  absl::Notification others_done;
  std::jthread stuck_job([&] {
    std::vector<Holding> ranks(2);
    ranks[1].Add(w, {All(w.shape)}, nullptr, [&](int64_t) {
      if (!stuck.HasBeenNotified()) stuck.Notify();
      others_done.WaitForNotification();
      return absl::OkStatus();
    });
    RunJob(2, [&](int rank, Checkpointer& checkpointer) {
      EXPECT_THAT(checkpointer.Save("stuck", ranks[rank].state, {.wait = {absl::Seconds(3)}}),
                  Fails(Code::kDeadlineExceeded, "data from rank 1"));
      if (rank == 0) others_done.Notify();
    });
  });
  stuck.WaitForNotification();
  OnThreads(4, [&](int job) { EXPECT_OK(SaveWhole(std::to_string(job), {w})); });
  stuck_job.join();
  EXPECT_THAT(Listed(), ::testing::UnorderedElementsAre("0", "1", "2", "3"));
  ExpectNoLeftovers();
}

TEST_F(JobsTest, JobsTakeTurnsWhenTheBudgetIsOneWindow) {
  server_options_.memory = 2 * server_options_.window_size;
  Restart();
  std::vector<Whole> tensors;
  tensors.reserve(4);
  for (int job = 0; job < 4; ++job) tensors.push_back(Make("w", {20000}));
  std::latch all_saved(4);
  OnThreads(4, [&](int job) {
    RunJob(1, [&](int, Checkpointer& checkpointer) {
      Holding holding;
      holding.Add(tensors[job]);
      for (const char* round : {"a", "b"})
        EXPECT_OK(checkpointer.Save(round + std::to_string(job), holding.state));
      all_saved.arrive_and_wait();
    });
  });
  for (int job = 0; job < 4; ++job) ExpectStored("b" + std::to_string(job), {tensors[job]});
}

TEST_F(JobsTest, OfJobsThatRaceForANameOneWinsWhole) {
  const std::vector<Whole> tensors = {Make("w", {9000}), Make("w", {9000}), Make("w", {9000})};
  for (const std::string name : {"a", "b", "c", "d", "e"}) {
    std::atomic<int> winners = 0;
    OnThreads(3, [&](int job) {
      const absl::StatusOr<Info> info = SaveWhole(name, {tensors[job]});
      winners += info.ok() ? 1 : 0;
      if (info.ok()) return ExpectStored(name, {tensors[job]});
      EXPECT_THAT(info, Fails(Code::kAlreadyExists, name));
    });
    EXPECT_EQ(winners, 1);
  }
  ExpectNoLeftovers();
}

TEST_F(JobsTest, RankZeroServesAFolderAtAGivenAddress) {
  const std::string address = FreeAddress();
  const TempFolder folder;
  EXPECT_THAT(Launch(folder / "new/run", {{.rank = 1, .world_size = 2, .coordinator = address},
                                          {.rank = 0, .world_size = 2, .coordinator = address}}),
              ::testing::Each(absl::OkStatus()));
  EXPECT_OK(Must(RunClient::Connect(folder / "new/run")).Verify("a"));
  EXPECT_THAT(Checkpointer::Join(folder.path(), {0, 2}),
              Fails(Code::kInvalidArgument, "coordinator"));
  EXPECT_THAT(Checkpointer::Join(folder.path(), {.world_size = 2, .coordinator = "0.0.0.0:1"}),
              Fails(Code::kInvalidArgument, "TIEPOINT_TOKEN"));
}

TEST_F(JobsTest, ARankLeftFromAnEarlierLaunchAtThatAddressHasNoPartInTheNext) {
  const Address address = Must(Address::Parse(FreeAddress()));
  const TempFolder folder;
  const auto rank = [&](int number) {
    return Must(Checkpointer::Join(
        folder.path(), {.rank = number, .world_size = 2, .coordinator = address.ToString()}));
  };
  const ServerOptions killed{
      .storage = Must(OpenFolderStorage(folder.path())), .root_is_run = true, .listen = address};
  auto server = Must(Server::Start(killed));
  const auto leftover = rank(1);
  server.reset();

  const auto first = rank(0);
  // On a busy machine it may give up before it has reached the new rank 0.
  EXPECT_THAT(leftover->Save("a", {}, {.wait = {absl::Seconds(10)}}).status().code(),
              ::testing::AnyOf(Code::kAborted, Code::kUnavailable));
  const auto second = rank(1);
  OnThreads(2, [&](int number) { EXPECT_OK((number == 0 ? first : second)->Save("a", {})); });
  EXPECT_OK(Must(RunClient::Connect(folder.path())).Verify("a"));
}

TEST_F(JobsTest, RankZerosFailureToStartReachesAll) {
  WriteBytes(root_ / "file", "");
  std::string message;
  absl::Notification sent;
  std::vector<JobOptions> ranks = {{0, 2}, {1, 2}};
  for (JobOptions& options : ranks) {
    options.single_host = true;
    options.broadcast = [&, rank = options.rank](const std::string& own) {
      if (rank == 0) {
        message = own;
        sent.Notify();
      }
      sent.WaitForNotification();
      return message;
    };
  }
  EXPECT_THAT(Launch(root_ / "file", ranks),
              ::testing::Each(Fails(ErrorKind::kStorage, "Not a directory")));
}

TEST_F(JobsTest, AMissingOrWrongTokenIsRefused) {
  server_options_.token = "right";
  Restart();
  for (const std::string token : {"", "wrong", "righ", "rightright"}) {
    job_options_.connect.token = token;
    EXPECT_THAT(Checkpointer::Join(Target(), job_options_), Fails(Code::kUnauthenticated, "token"));
    EXPECT_THAT(Client().List(), Fails(Code::kUnauthenticated, "token"));
  }
  job_options_.connect.token = "right";
  EXPECT_OK(SaveWhole("a", {Make("w", {1})}));
}

}  // namespace
}  // namespace tiepoint::testing
