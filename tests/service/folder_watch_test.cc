#include "store/watch/folder_watch.h"

#include <sys/resource.h>

#include <filesystem>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "gmock/gmock.h"
#include "store/folder/folder_storage.h"
#include "tests/support/faulty_storage.h"
#include "tests/support/scenarios.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

class FolderWatchTest : public ::testing::Test {
 protected:
  // The kernel has queued an event before the call that causes it returns, so this need not wait.
  FolderWatch::Runs News(const FolderWatch::Runs& runs = {"other", "run"}) {
    FolderWatch::Runs news;
    for (int read = 0; read < 8; ++read) news.merge(watch_.Wait(runs, absl::ZeroDuration()));
    return news;
  }

  void ExpectToHearOf(const char* name) {
    News();
    ASSERT_OK(SaveStep(storage_, name, 1));
    EXPECT_THAT(News(), ElementsAre("run")) << name;
    EXPECT_THAT(News(), IsEmpty()) << name;
  }

  const TempFolder top_;
  const std::shared_ptr<Storage> storage_ = Must(OpenFolderStorage(top_ / "not/there"));
  FolderWatch watch_{storage_};
};

TEST_F(FolderWatchTest, ItsBeginningIsNewsOnce) {
  EXPECT_THAT(News({"run"}), ElementsAre("run"));
  EXPECT_THAT(News(), ElementsAre("other"));
  EXPECT_THAT(News(), IsEmpty());
}

TEST_F(FolderWatchTest, ItFollowsARunThatIsBegunMovedAndRemoved) {
  News({"run"});
  ASSERT_OK(SaveStep(storage_, "first", 1));
  EXPECT_THAT(News({"run"}), ElementsAre("run"));
  ExpectToHearOf("second");
  fs::rename(storage_->Locate("run"), top_ / "away");
  ExpectToHearOf("after-the-move");
  ExpectToHearOf("again");
  // An open file keeps the kernel from saying that the folders above it have gone.
  const auto held = Must(storage_->TakeLease("run/.tiepoint/held"));
  fs::remove_all(storage_->Locate("run"));
  ExpectToHearOf("after-the-removal");
  ExpectToHearOf("once-more");
}

TEST_F(FolderWatchTest, ACommitIsNoNewsWhileItMayBeUndone) {
  ASSERT_OK(SaveStep(storage_, "a", 1));
  News();
  int syncs = 0;
  const auto failing = WithHook(storage_, [&](std::string_view call, std::string_view path) {
    if (call != "sync" || path != "run" || !fs::exists(storage_->Locate("run/b")))
      return absl::OkStatus();
    ++syncs;
    EXPECT_THAT(News(), IsEmpty());
    return absl::InternalError("the sync fails");
  });
  EXPECT_FALSE(SaveStep(failing, "b", 2).ok());
  EXPECT_EQ(syncs, 1);
}

TEST_F(FolderWatchTest, ReadersAndOtherFilesAreNoNews) {
  ASSERT_OK(SaveStep(storage_, "a", 1));
  News();
  ASSERT_OK(storage_->MakeDirectories("run/.tiepoint/readers"));
  ASSERT_OK(storage_->TakeLease("run/.tiepoint/readers/one"));
  WriteBytes(storage_->Locate("run/log"), "text");
  fs::remove(storage_->Locate("run/log"));
  EXPECT_THAT(News(), IsEmpty());
}

TEST_F(FolderWatchTest, ItDoesNotFollowALink) {
  const auto outside = Must(OpenFolderStorage(top_ / "outside"));
  ASSERT_OK(SaveStep(outside, "a", 1));
  ASSERT_OK(storage_->MakeDirectories(""));
  fs::create_symlink(outside->Locate("run"), storage_->Locate("run"));
  News();
  ASSERT_OK(SaveStep(outside, "b", 2));
  EXPECT_THAT(News(), IsEmpty());
}

TEST_F(FolderWatchTest, WithoutAnInstanceItIsSilentUntilItGetsOne) {
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &usual), 0);
  const rlimit few{2, usual.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &few), 0);
  const FolderWatch::Runs news = News({"run"});
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &usual), 0);
  EXPECT_THAT(news, IsEmpty());
  EXPECT_THAT(News(), ElementsAre("other", "run"));
}

}  // namespace
}  // namespace tiepoint::testing
