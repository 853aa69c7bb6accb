// Several writers under one coordinator.

#include <atomic>
#include <cerrno>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/call_once.h"
#include "absl/strings/match.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "store/folder/folder_storage.h"
#include "store/names.h"
#include "tests/support/faulty_storage.h"
#include "tests/support/proxy.h"
#include "tests/support/service_fixture.h"

namespace tiepoint::testing {
namespace {

using ::testing::IsEmpty;

class WritersTest : public ServiceTest {
 protected:
  WritersTest() {
    server_options_.writes = false;
    server_options_.writer_grace = absl::Seconds(2);
    Restart();
    for (int rank = 0; rank < 3; ++rank) {
      ranks_[rank].Add(tensors_[0], Chunk(tensors_[0].shape, 0, rank, 3));
      ranks_[rank].Add(tensors_[1], Chunk(tensors_[1].shape, 1, rank, 3));
      ranks_[rank].Add(tensors_[2]);
    }
  }

  // Returns once it has been taken or refused. The hook sees nothing of its joining.
  absl::Status AddWriter(const StorageHook& hook = nullptr,
                         const std::function<void(ServerOptions&)>& adjust = nullptr) {
    ServerOptions options = server_options_;
    options.writes = true;
    options.listen.port = 0;
    options.writer_of = server_->address();
    options.storage = WithHook(options.storage, [hook](auto call, std::string_view path) {
      return hook && !path.starts_with(kProbeFolder) ? hook(call, path) : absl::OkStatus();
    });
    if (adjust) adjust(options);
    const Server& writer = *writers_.emplace_back(Must(Server::Start(options)));
    Eventually([&] { return !absl::IsUnavailable(writer.Registered()); });
    return writer.Registered();
  }

  const std::vector<Whole> tensors_ = {Make("rows", {100, 90}), Make("columns", {70, 130}),
                                       Make("replica", {9000})};
  std::vector<Holding> ranks_{3};
  std::vector<std::unique_ptr<Server>> writers_;
};

TEST_F(WritersTest, TheBytesAreTheSameForAnyNumberOfWritersAndEachSyncsItsOwn) {
  std::vector<std::atomic<int>> syncs(5);
  std::map<std::string, std::string> first;
  for (int count = 1; count <= 5; ++count) {
    ASSERT_OK(AddWriter([&syncs, count](std::string_view call, std::string_view) {
      syncs[count - 1] += call == "finish" ? 1 : 0;
      return absl::OkStatus();
    }));
    job_options_.connect.transport = count % 2 == 0 ? Transport::kGrpc : Transport::kAuto;
    for (std::atomic<int>& number : syncs) number = 0;
    const std::string name = std::to_string(count);
    ASSERT_OK(Save(name, ranks_, {.max_file_size = 80'000}));
    for (int writer = 0; writer < count; ++writer) EXPECT_GT(syncs[writer], 0);
    ExpectStored(name, tensors_);
    auto files = FilesIn(PathOf(name));
    files.erase("tiepoint.json");
    if (count == 1) first = files;
    EXPECT_TRUE(files == first);
  }
  writers_.clear();
}

TEST_F(WritersTest, KeptPlansServeOnlyTheLayoutAndTheWritersThatTheyWereMadeFor) {
  ASSERT_OK(AddWriter());
  ASSERT_OK(AddWriter());
  // The same sizes, so that a plan of the one would fit the other and give wrong bytes.
  std::vector<Holding> turned(3);
  for (int rank = 0; rank < 3; ++rank) {
    for (const Whole& tensor : tensors_)
      turned[rank].Add(tensor, Chunk(tensor.shape, 0, 2 - rank, 3));
  }
  RunJob(3, [&](int rank, Checkpointer& checkpointer) {
    for (int save = 0; save < 9; ++save) {
      if (rank == 0 && save == 5) {
        EXPECT_OK(AddWriter());
      }
      if (rank == 0 && save == 7) writers_.erase(writers_.begin());
      const Holding& held = (save / 2 == 1 ? turned : ranks_)[rank];
      EXPECT_OK(checkpointer.Save(std::to_string(save), held.state));
    }
  });
  for (int save = 0; save < 9; ++save) ExpectStored(std::to_string(save), tensors_);
}

TEST_F(WritersTest, AWriterWithAnotherStoreOrNoTokenIsRefused) {
  server_options_.token = "secret";
  Restart();
  const TempFolder other;
  EXPECT_THAT(AddWriter(nullptr,
                        [&](ServerOptions& options) {
                          options.storage = Must(OpenFolderStorage(other.path()));
                        }),
              Fails(Code::kFailedPrecondition, other.path(), "is not the store of the coordinator",
                    root_.path()));
  EXPECT_THAT(AddWriter(nullptr, [](ServerOptions& options) { options.token = ""; }),
              Fails(Code::kUnauthenticated));
}

TEST_F(WritersTest, WithoutAWriterASaveWaitsAndSaysForWhat) {
  EXPECT_THAT(Save("a", ranks_, {.wait = {absl::Milliseconds(300)}}),
              Fails(Code::kDeadlineExceeded, "a writer to join"));
}

TEST_F(WritersTest, WritersFindTheNextCoordinator) {
  ASSERT_OK(AddWriter());
  Restart();
  ASSERT_OK(Save("a", ranks_));
  ExpectStored("a", tensors_);
}

TEST_F(WritersTest, AWritersStorageErrorFailsTheSaveAndNamesIt) {
  ASSERT_OK(AddWriter());
  ASSERT_OK(AddWriter([](std::string_view call, std::string_view path) {
    return call == "finish" ? StorageError(EIO, "sync", path) : absl::OkStatus();
  }));
  ExpectRefused(ranks_,
                Fails(ErrorKind::kStorage, "the writer at " + writers_[1]->address().ToString(),
                      "Input/output"));
}

TEST_F(WritersTest, AMountThatLosesWritesIsNoticedByTheProbeOrAtTheCommit) {
  // It puts its own copy in the place of the whole file.
  const StorageHook upload = [&](std::string_view call, std::string_view path) {
    const std::string file = root_ / std::string(path);
    if (call == "finish") WriteBytes(file, std::string(ReadBytes(file).size(), '\0'));
    return absl::OkStatus();
  };
  const auto from_the_start = [&](ServerOptions& options) {
    options.storage = WithHook(options.storage, upload);
  };
  EXPECT_THAT(AddWriter(nullptr, from_the_start),
              Fails(Code::kFailedPrecondition, "does not keep what two hosts write to one file"));
  writers_.clear();
  ASSERT_OK(AddWriter());
  ASSERT_OK(AddWriter(upload));
  ASSERT_OK(Save("a", ranks_));
  ExpectStored("a", tensors_);
  EXPECT_THAT(TakeWarnings(), ::testing::Contains(::testing::ContainsRegex(
                                  "has not kept what a writer wrote.*with one writer")));
}

TEST_F(WritersTest, AWriterThatRanksCannotReachIsNamed) {
  ASSERT_OK(
      AddWriter(nullptr, [](ServerOptions& options) { options.advertised_host = "127.0.0.2"; }));
  EXPECT_THAT(Save("a", ranks_, {.wait = {absl::Seconds(2)}}),
              Fails(Code::kUnavailable, "cannot reach the writer at 127.0.0.2:"));
  EXPECT_THAT(Listed(), IsEmpty());
  ExpectNoLeftovers();
}

// Its disk hangs in a write and its link to the coordinator goes. It wakes after the commit.
TEST_F(WritersTest, ALostWritersSaveIsTriedAgainAndItCannotTouchTheResult) {
  Proxy link(server_->address().port);
  absl::Notification committed;
  std::atomic<int> late_writes = 0;
  ASSERT_OK(AddWriter());
  ASSERT_OK(AddWriter(
      [&](std::string_view call, std::string_view) {
        if (call != "write") return absl::OkStatus();
        link.Cut();
        committed.WaitForNotification();
        ++late_writes;
        return absl::OkStatus();
      },
      [&](ServerOptions& options) { options.writer_of = Must(Address::Parse(link.address())); }));
  EXPECT_OK(Save("a", ranks_));
  const auto files = FilesIn(PathOf("a"));
  const auto modified = std::filesystem::last_write_time(PathOf("a/model.safetensors"));
  absl::SleepFor(absl::Milliseconds(20));
  committed.Notify();
  writers_.clear();
  EXPECT_GT(late_writes, 0);
  EXPECT_TRUE(FilesIn(PathOf("a")) == files);
  EXPECT_EQ(std::filesystem::last_write_time(PathOf("a/model.safetensors")), modified);
  ExpectStored("a", tensors_);
  ExpectNoLeftovers();
}

// A rank whose stream to a writer broke waits 5 s beyond the grace to hear of the attempt.
TEST_F(WritersTest, RanksOutwaitASlowClearingOfALostWritersStaging) {
  const auto was_slow = std::make_shared<std::atomic<bool>>();
  const std::shared_ptr<Storage> plain = server_options_.storage;
  server_options_.storage = WithObserver(plain, [was_slow](auto call, std::string_view path) {
    if (call == "rename" && absl::StrContains(path, kTrashFolder) && !was_slow->exchange(true))
      absl::SleepFor(absl::Seconds(16));
  });
  Restart();
  server_options_.storage = plain;
  job_options_.connect.timeout = absl::Minutes(2);
  absl::Notification writing;
  absl::once_flag once;
  ASSERT_OK(AddWriter());
  ASSERT_OK(AddWriter([&](std::string_view call, std::string_view) {
    if (call != "write") return absl::OkStatus();
    absl::call_once(once, [&] { writing.Notify(); });
    absl::SleepFor(absl::Milliseconds(300));
    return absl::OkStatus();
  }));
  const std::jthread killer([&] {
    writing.WaitForNotification();
    writers_.pop_back();
  });
  EXPECT_OK(Save("a", ranks_));
  EXPECT_TRUE(*was_slow);
  ExpectStored("a", tensors_);
}

}  // namespace
}  // namespace tiepoint::testing
