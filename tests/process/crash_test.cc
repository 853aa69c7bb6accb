// Ranks and daemons as real processes, killed and frozen in mid-save.

#include <csignal>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/process.h"
#include "tests/support/proxy.h"
#include "tiepoint/client/checkpointer.h"
#include "tiepoint/client/run_client.h"

namespace tiepoint::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using Ranks = std::vector<std::unique_ptr<Process>>;

class CrashTest : public ::testing::TestWithParam<bool> {
 protected:
  // Three ranks without a job id, the worst case for telling launches apart.
  Ranks Launch(int fill, int victim = -1, int signal = 0, const std::string& timeout = "10m") {
    Ranks ranks;
    for (int rank = 0; rank < 3; ++rank) {
      ranks.push_back(std::make_unique<Process>(std::vector<std::string>{
          "tests/process/rank", "--target=" + daemon_->Url("/run"), "--world_size=3",
          absl::StrCat("--rank=", rank), absl::StrCat("--fill=", fill),
          absl::StrCat("--signal=", rank == victim ? signal : 0), "--timeout=" + timeout,
          GetParam() ? "--grpc" : "--nogrpc"}));
    }
    return ranks;
  }

  static void ExpectFailure(Process& rank, const std::string& phrase) {
    EXPECT_EQ(rank.Wait(), 1);
    EXPECT_THAT(rank.out(), HasSubstr(phrase));
  }

  void ExpectARestartToCommit() {
    for (const auto& rank : Launch(2)) EXPECT_EQ(rank->Wait(), 0) << rank->out();
  }

  void ExpectOnlyTheRestartsBytes() {
    const std::string bytes = ReadBytes(root_ / "run/step-20/model.safetensors");
    EXPECT_EQ(bytes.size(), 4096 + (36 << 20));
    EXPECT_EQ(bytes.find_first_not_of('\2', 4096), std::string::npos);
    EXPECT_OK(Must(RunClient::Connect(root_ / "run")).Verify("step-20"));
    EXPECT_TRUE(Eventually(
        [&] { return Staged().empty() && NamesIn(root_ / "run/.tiepoint/trash").empty(); }));
  }

  std::unique_ptr<Daemon> Start(const std::string& drain = "60") {
    return std::make_unique<Daemon>(root_.path(),
                                    std::vector<std::string>{listen_, "--drain", drain});
  }

  std::vector<std::string> Staged() { return NamesIn(root_ / "run/.tiepoint/staging"); }

  TempFolder root_;
  const std::string listen_ = absl::StrCat("--listen=127.0.0.1:", SparePort());
  std::unique_ptr<Daemon> daemon_ = Start();
};

// Their timeout is longer than this test's, so passing shows that they did not wait for it.
TEST_P(CrashTest, AKilledRankFailsTheOthersAtOnceAndLeavesNoByteInTheRetry) {
  const Ranks ranks = Launch(1, 1, SIGKILL);
  EXPECT_EQ(ranks[1]->Wait(), 128 + SIGKILL);
  for (const int survivor : {0, 2}) ExpectFailure(*ranks[survivor], "ABORTED: rank 1 has died");
  EXPECT_THAT(Must(Must(RunClient::Connect(root_ / "run")).List()), IsEmpty());
  ExpectARestartToCommit();
  ExpectOnlyTheRestartsBytes();
}

TEST_P(CrashTest, AFrozenRankTakesNoPartInTheRestartedJob) {
  const Ranks old = Launch(1, 0, SIGSTOP);
  old[0]->WaitUntilStopped();
  EXPECT_TRUE(Eventually([&] {
    Process status({"cli/tiepoint", "status", daemon_->Url()});
    return status.Wait() == 0 &&
           ::testing::Value(status.out(), ::testing::ContainsRegex(
                                              "run/step-20 +3 +streaming .* of 37.8 MB +rank 0"));
  }));

  // The old job is still in mid-save while the new one runs, and thaws in the middle of that.
  const Ranks restarted = Launch(2, 2, SIGSTOP);
  restarted[2]->WaitUntilStopped();
  old[1]->Signal(SIGKILL);
  ExpectFailure(*old[2], "rank 1 has died");
  old[0]->Signal(SIGCONT);
  ExpectFailure(*old[0], "rank 1 has died");
  restarted[2]->Signal(SIGCONT);
  for (const auto& rank : restarted) EXPECT_EQ(rank->Wait(), 0) << rank->out();
  ExpectOnlyTheRestartsBytes();
}

TEST_P(CrashTest, RanksWaitForAKilledDaemonsSuccessor) {
  const Ranks ranks = Launch(2, 0, SIGSTOP);
  ranks[0]->WaitUntilStopped();
  daemon_.reset();
  ranks[0]->Signal(SIGCONT);
  EXPECT_THAT(Staged(), SizeIs(1));
  daemon_ = Start();
  for (const auto& rank : ranks) EXPECT_EQ(rank->Wait(), 0) << rank->out();
  ExpectOnlyTheRestartsBytes();
}

TEST_P(CrashTest, WithoutASuccessorTheyFailAtTheirDeadline) {
  const Ranks ranks = Launch(1, 0, SIGSTOP, "2s");
  ranks[0]->WaitUntilStopped();
  daemon_.reset();
  ranks[0]->Signal(SIGCONT);
  for (const auto& rank : ranks)
    ExpectFailure(*rank, "UNAVAILABLE: tried for 2s: cannot reach the daemon");
}

TEST_P(CrashTest, AFrozenDaemonHangsNoRank) {
  const Ranks ranks = Launch(1, 0, SIGSTOP, "3s");
  ranks[0]->WaitUntilStopped();
  daemon_->Signal(SIGSTOP);
  ranks[0]->Signal(SIGCONT);
  for (const auto& rank : ranks)
    ExpectFailure(*rank, "DEADLINE_EXCEEDED: no answer from the daemon");
  daemon_->Signal(SIGCONT);
  ExpectARestartToCommit();
  ExpectOnlyTheRestartsBytes();
}

TEST_P(CrashTest, ASecondDaemonLeavesALiveAttemptAlone) {
  const Ranks ranks = Launch(2, 0, SIGSTOP);
  ranks[0]->WaitUntilStopped();
  const Daemon second(root_.path());
  EXPECT_EQ(
      Process({"tests/process/rank", "--target=" + second.Url("/run"), "--name=other"}).Wait(), 0);
  ranks[0]->Signal(SIGCONT);
  for (const auto& rank : ranks) EXPECT_EQ(rank->Wait(), 0) << rank->out();
  ExpectOnlyTheRestartsBytes();
}

TEST_P(CrashTest, SigtermFinishesTheSaveUnderWayAndTakesNoOther) {
  const Ranks ranks = Launch(2, 0, SIGSTOP);
  ranks[0]->WaitUntilStopped();
  daemon_->Signal(SIGTERM);
  EXPECT_TRUE(Eventually([&] { return !Checkpointer::Join(daemon_->Url("/other")).ok(); }));
  ranks[0]->Signal(SIGCONT);
  for (const auto& rank : ranks) EXPECT_EQ(rank->Wait(), 0) << rank->out();
  EXPECT_EQ(daemon_->Wait(), 0);
  ExpectOnlyTheRestartsBytes();
}

TEST_P(CrashTest, PastItsDeadlineSigtermLeavesTheSaveToTheSuccessor) {
  daemon_.reset();
  daemon_ = Start("0.2");
  const Ranks ranks = Launch(2, 0, SIGSTOP);
  ranks[0]->WaitUntilStopped();
  daemon_->Signal(SIGTERM);
  EXPECT_EQ(daemon_->Wait(), 0);
  EXPECT_THAT(Staged(), IsEmpty());
  daemon_ = Start();
  ranks[0]->Signal(SIGCONT);
  for (const auto& rank : ranks) EXPECT_EQ(rank->Wait(), 0) << rank->out();
  ExpectOnlyTheRestartsBytes();
}

INSTANTIATE_TEST_SUITE_P(OverGrpc, CrashTest, ::testing::Bool());

}  // namespace
}  // namespace tiepoint::testing
