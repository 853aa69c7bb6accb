// What is pruned after a save, and what never is.

#include <atomic>
#include <cerrno>
#include <cmath>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/synchronization/notification.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/pruning.h"
#include "store/folder/folder_storage.h"
#include "tests/support/faulty_storage.h"
#include "tests/support/service_fixture.h"

namespace tiepoint::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;

class RetentionTest : public ServiceTest {
 protected:
  // Steps count from 1, and name the checkpoints.
  void SaveLosses(const std::vector<std::optional<double>>& losses) {
    for (const std::optional<double>& loss : losses) {
      SaveOptions options{.step = ++step_};
      if (loss) options.metrics["loss"] = *loss;
      ASSERT_OK(SaveWhole(std::to_string(step_), {w_}, options));
    }
  }
  void SaveMore(int count) { SaveLosses(std::vector<std::optional<double>>(count)); }

  const Whole w_ = Make("w", {3000});
  int step_ = 0;
};

TEST_F(RetentionTest, TheLastGoByCommitOrderAndNotByStep) {
  job_options_.keep_last = 2;
  for (const int step : {900, 1000, 5, 6})
    ASSERT_OK(SaveWhole(std::to_string(step), {}, {.step = step}));
  EXPECT_THAT(Listed(), ElementsAre("5", "6"));
}

TEST_F(RetentionTest, TheBestAreKeptBesideTheNewest) {
  job_options_.keep_best = 2;
  job_options_.best_metric = "loss";
  SaveLosses({3, 1, std::nullopt, NAN, 2, 2, 9});
  EXPECT_THAT(Listed(), ElementsAre("2", "6", "7"));
  job_options_.best_is_highest = true;
  SaveLosses({0});
  EXPECT_THAT(Listed(), ElementsAre("6", "7", "8"));
}

TEST_F(RetentionTest, AMisspeltMetricCostsNoCheckpoint) {
  job_options_.keep_best = 1;
  job_options_.best_metric = "los";
  SaveLosses({1, 2, 3});
  EXPECT_THAT(Listed(), ElementsAre("1", "2", "3"));
}

TEST_F(RetentionTest, RulesAddUpAndAJobsReplaceTheDaemons) {
  server_options_.retention.set_keep_last(2);
  server_options_.retention.set_keep_every(3);
  Restart();
  SaveMore(8);
  EXPECT_THAT(Listed(), ElementsAre("3", "6", "7", "8"));
  job_options_.keep_every = 2;
  SaveMore(1);
  EXPECT_THAT(Listed(), ElementsAre("6", "8", "9"));
}

TEST_F(RetentionTest, UnfitRulesAreRefused) {
  EXPECT_THAT(Checkpointer::Join(Target(), {.keep_best = 1}),
              Fails(Code::kInvalidArgument, "best_metric"));
  EXPECT_THAT(Checkpointer::Join(Target(), {.keep_every = -1}),
              Fails(Code::kInvalidArgument, "negative"));
  RunJob(1, [&](int, Checkpointer& checkpointer) { EXPECT_OK(checkpointer.Save("a", {})); });
  OnThreads(2, [&](int rank) {
    EXPECT_THAT(
        Must(Checkpointer::Join(
                 Target(), {.rank = rank, .world_size = 2, .job_id = "j", .keep_last = rank + 1}))
            ->Save("b", {}),
        Fails(ErrorKind::kMismatch, "what to keep"));
  });
}

TEST_F(RetentionTest, AFailedSavePrunesNothing) {
  SaveMore(3);
  job_options_.keep_last = 1;
  EXPECT_THAT(SaveWhole("3", {}), Fails(Code::kAlreadyExists));
  EXPECT_THAT(Listed(), ElementsAre("1", "2", "3"));
}

TEST_F(RetentionTest, CopiesLinksAndFilesOfOthersAreLeftAlone) {
  job_options_.keep_last = 1;
  SaveMore(1);
  ExpectNoLeftovers();
  fs::copy(PathOf("1"), PathOf("backup"), fs::copy_options::recursive);
  fs::create_directory_symlink("backup", PathOf("link"));
  EXPECT_EQ(Must(Client().Latest()).value_or(Info{}).name, "1");
  WriteBytes(PathOf("1/eval/results.json"), "precious");
  SaveMore(2);
  EXPECT_THAT(Listed(), ElementsAre("backup", "link", "3"));
  EXPECT_THAT(FilesIn(PathOf("1")), ElementsAre(std::pair("eval/results.json", "precious")));
  EXPECT_THAT(NamesIn(PathOf("1")), ElementsAre("eval"));
  EXPECT_OK(Client().Verify("backup"));
}

TEST_F(RetentionTest, ACheckpointThatAJobIsLoadingGoesOnlyAfterwards) {
  job_options_.keep_last = 1;
  SaveMore(1);
  Holding holding(Holding::kDestination);
  holding.Add(w_);
  const auto loader = Must(Checkpointer::Join(Target()));
  std::optional<Checkpoint> checkpoint = Must(loader->Open("latest"));
  SaveMore(2);
  EXPECT_THAT(Listed(), ElementsAre("1", "3"));
  ASSERT_OK(loader->Load(*checkpoint, {}, {.strict = false}));
  SaveMore(1);
  ASSERT_OK(loader->Load(*checkpoint, holding.state));
  EXPECT_TRUE(holding.IsLoaded());
  checkpoint.reset();
  SaveMore(1);
  EXPECT_THAT(Listed(), ElementsAre("5"));
}

TEST_F(RetentionTest, SoDoesOneThatALoneReaderHasOpened) {
  job_options_.keep_last = 1;
  for (const std::string& target : {Target(), PathOf("")}) {
    SaveMore(1);
    Holding holding(Holding::kDestination);
    holding.Add(w_);
    std::optional<Checkpoint> checkpoint =
        Must(Must(RunClient::Connect(target, {.transport = Transport::kGrpc})).Open("latest"));
    SaveMore(1);
    ASSERT_OK(checkpoint->Load({}, {.strict = false}));
    SaveMore(1);
    ASSERT_OK(checkpoint->Load(holding.state));
    EXPECT_TRUE(holding.IsLoaded());
    checkpoint.reset();
    SaveMore(1);
    EXPECT_THAT(Listed(), ElementsAre(std::to_string(step_)));
    checkpoint = Must(Must(RunClient::Connect(target)).Open("latest"));
    ASSERT_OK(Client().Delete("latest"));
    EXPECT_THAT(checkpoint->Load(holding.state), Fails(Code::kNotFound, "deleted"));
  }
}

TEST_F(RetentionTest, ACommitThatMayYetBeUndoneStandsInForNoOther) {
  absl::Notification renamed;
  absl::Notification pruned;
  std::atomic<bool> committing = false;
  const auto failing = WithHook(Must(OpenFolderStorage(root_.path())),
                                [&](std::string_view call, std::string_view path) {
                                  if (call == "rename" && path == "run/undone") committing = true;
                                  if (call == "rename" || !committing.exchange(false))
                                    return absl::OkStatus();
                                  renamed.Notify();
                                  pruned.WaitForNotification();
                                  return StorageError(EIO, call, path);
                                });
  const auto second = Must(Server::Start({.storage = failing}));
  SaveMore(1);
  const std::jthread other([&] {
    const std::string target = "grpc://" + second->address().ToString() + "/run";
    EXPECT_THAT(Must(Checkpointer::Join(target))->Save("undone", {}), Fails(ErrorKind::kStorage));
  });
  renamed.WaitForNotification();
  v1::Retention retention;
  retention.set_keep_last(1);
  EXPECT_THAT(Listed(), ElementsAre("1", "undone"));
  EXPECT_OK(Prune(Catalogue(server_options_.storage, "run"), retention));
  EXPECT_THAT(Listed(), ElementsAre("1", "undone"));
  pruned.Notify();
}

TEST_F(RetentionTest, ThereIsAlwaysALatestWhileAnotherJobPrunes) {
  job_options_.keep_last = 1;
  SaveMore(1);
  // They are examined first, and give a save the time to overtake the reader.
  for (int i = 0; i < 1000; ++i) fs::create_directory(PathOf("0" + std::to_string(i)));
  const RunClient reader = Client();
  for (int round = 0; round < 10; ++round) {
    std::atomic<bool> saved = false;
    const std::jthread saver([&] {
      SaveMore(1);
      saved = true;
    });
    while (!saved) EXPECT_TRUE(Must(reader.Latest()).has_value());
  }
}

TEST_F(RetentionTest, TwoDaemonsThatPruneOneRunLeaveItWhole) {
  const auto second = Must(Server::Start({.storage = Must(OpenFolderStorage(root_.path()))}));
  const std::vector<std::string> targets = {Target(),
                                            "grpc://" + second->address().ToString() + "/run"};
  OnThreads(4, [&](int job) {
    Holding holding;
    holding.Add(w_);
    const auto checkpointer = Must(Checkpointer::Join(targets[job % 2], {.keep_last = 2}));
    for (int i = 0; i < 15; ++i)
      EXPECT_OK(checkpointer->Save(std::to_string((job * 100) + i), holding.state));
  });
  job_options_.keep_last = 2;
  ASSERT_OK(SaveWhole("last", {w_}));
  EXPECT_THAT(Listed(), ElementsAre(::testing::_, "last"));
  for (const std::string& name : Listed()) ExpectStored(name, {w_});
  ExpectNoLeftovers();
}

}  // namespace
}  // namespace tiepoint::testing
