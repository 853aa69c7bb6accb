// A storage that stalls holds up only what needs it, and a long run asks no more of it.

#include <atomic>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "absl/strings/match.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "store/names.h"
#include "tests/support/faulty_storage.h"
#include "tests/support/service_fixture.h"

namespace tiepoint::testing {
namespace {

using ::testing::ElementsAre;

class SlowStorageTest : public ServiceTest {
 protected:
  ~SlowStorageTest() override { server_.reset(); }

  void Observe(const StorageObserver& observer) {
    server_options_.storage = WithObserver(server_options_.storage, observer);
    Restart();
  }

  // Stalls each such call within `folder` until `resume_` is notified.
  void Stall(const std::string& kind, std::string_view folder) {
    Observe([this, kind, folder](std::string_view call, std::string_view path) {
      if (call != kind || !absl::StrContains(path, folder)) return;
      stalled_ = true;
      resume_.WaitForNotification();
    });
  }

  std::atomic<bool> stalled_ = false;
  absl::Notification resume_;
  const Whole w_ = Make("w", {3000});
};

TEST_F(SlowStorageTest, AJobThatStallsInReleasingALeaseStopsNoOtherJobsClock) {
  ASSERT_OK(SaveWhole("a", {w_}));
  Stall("release", kReaderFolder);
  const std::jthread loader([&] { EXPECT_OK(Must(Checkpointer::Join(Target()))->Open("a")); });
  EXPECT_TRUE(Eventually([&] { return stalled_.load(); }));

  // Only the coordinator's clock knows who is missing.
  JobOptions options = job_options_;
  options.world_size = 2;
  options.job_id = "other";
  const auto alone = Must(Checkpointer::Join(Target(), options));
  EXPECT_THAT(alone->Save("b", {}, {.wait = {absl::Milliseconds(300)}}),
              Fails(Code::kDeadlineExceeded, "rank 1"));
  EXPECT_OK(SaveWhole("c", {w_}));
  resume_.Notify();
}

TEST_F(SlowStorageTest, TheVerdictOfADurableSaveDoesNotWaitForPruning) {
  server_options_.prune_wait = absl::Milliseconds(20);
  Stall("rename", kLeavingFolder);
  job_options_.keep_last = 1;
  const auto job = Must(Checkpointer::Join(Target(), job_options_));
  for (const char* name : {"1", "2", "3"}) EXPECT_OK(job->Save(name, {}));
  EXPECT_TRUE(Eventually([&] { return stalled_.load(); }));
  EXPECT_THAT(Listed(), ElementsAre("1", "2", "3"));
  resume_.Notify();
  EXPECT_TRUE(Eventually([&] { return Listed().size() == 1; }));
  EXPECT_THAT(Listed(), ElementsAre("3"));
}

TEST_F(SlowStorageTest, ASaveWithRetentionReadsNoManifestThatItKnows) {
  const auto old_reads = std::make_shared<std::atomic<int>>();
  Observe([old_reads](std::string_view call, std::string_view path) {
    if (call == "open" && path.starts_with("run/old") && path.ends_with(kManifestFile))
      ++*old_reads;
  });
  job_options_.keep_last = 1;
  job_options_.keep_every = 2;
  const auto job = Must(Checkpointer::Join(Target(), job_options_));
  for (int i = 0; i < 20; ++i) ASSERT_OK(job->Save("old" + std::to_string(i), {}, {.step = 2 * i}));
  // A manifest counts as known only once the file system's clock has moved on.
  absl::SleepFor(absl::Milliseconds(50));
  for (const char* name : {"a", "b"}) ASSERT_OK(job->Save(name, {}, {.step = 1}));
  EXPECT_GT(old_reads->exchange(0), 0);
  for (const char* name : {"c", "d"}) ASSERT_OK(job->Save(name, {}, {.step = 1}));
  EXPECT_EQ(*old_reads, 0);
  EXPECT_EQ(Listed().size(), 21);

  // One that has changed is read again.
  WriteBytes(PathOf("old7/tiepoint.json"), "{}");
  EXPECT_THAT(job->Latest(), Fails(Code::kDataLoss, "old7"));
}

}  // namespace
}  // namespace tiepoint::testing
