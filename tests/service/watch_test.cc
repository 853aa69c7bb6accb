// Being told of commits, by the watch's own results.

#include <iterator>
#include <list>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/run/run_backend.h"
#include "client/run/watching.h"
#include "rpc/connection.h"
#include "tests/support/memory_storage.h"
#include "tests/support/scenarios.h"
#include "tests/support/service_fixture.h"
#include "tiepoint/v1/reader.grpc.pb.h"

namespace tiepoint::testing {
namespace {

class WatchTest : public ServiceTest {
 protected:
  void Watch(const std::string& target) {
    run_ = Must(MakeBackend(target, {}));
    watch_ = run_->Watch();
    ExpectNews();
  }

  // And that it comes to an end.
  void ExpectNews() {
    EXPECT_TRUE(Eventually([&] { return watch_->Wait(absl::Milliseconds(50)); }));
    EXPECT_TRUE(Eventually([&] { return !HasNewsSoon(); }));
  }

  bool HasNewsSoon() {
    for (int wait = 0; wait < 8; ++wait) {
      if (watch_->Wait(absl::Milliseconds(50))) return true;
    }
    return false;
  }

  std::shared_ptr<RunBackend> run_;
  std::unique_ptr<CommitWatch> watch_;
};

TEST_F(WatchTest, AFolderAndADaemonTellOfOthersCommitsAndNotOfHolds) {
  int step = 0;
  for (const std::string& target : {root_ / "run", Target()}) {
    Watch(target);
    for (int save = 0; save < 2; ++save) {
      ++step;
      ASSERT_OK(SaveStep(server_options_.storage, std::to_string(step), step));
      ExpectNews();
    }
    MovingHold hold(run_, 2);
    for (int after = 0; after < 3; ++after) hold.MoveAfter(after);
    EXPECT_FALSE(HasNewsSoon());
  }
}

TEST_F(WatchTest, ADaemonTellsOfItsOwnCommitsWhereTheKernelCannot) {
  server_options_.storage = MemoryStorage::Make();
  Restart();
  Watch(Target());
  for (const char* name : {"a", "b"}) {
    ASSERT_OK(SaveWhole(name, {Make("w", {2})}));
    ExpectNews();
  }
  Watch(Daemon() + "/other");
  ASSERT_OK(SaveWhole("c", {Make("w", {2})}));
  EXPECT_FALSE(HasNewsSoon());
}

TEST_F(WatchTest, ItOutlastsTheDaemon) {
  Watch(Target());
  server_options_.listen = server_->address();
  server_.reset();
  EXPECT_TRUE(Eventually([&] { return !HasNewsSoon(); }));
  Restart();
  ExpectNews();
  ASSERT_OK(SaveWhole("a", {Make("w", {2})}));
  ExpectNews();
}

// One Watch stream, with its first request sent.
struct RawWatch {
  RawWatch(const Connection& connection, const std::string& run) {
    connection.Prepare(context, absl::Minutes(10));
    stream = v1::ReaderService::Stub(connection.channel()).Watch(&context);
    v1::WatchRequest request;
    request.set_run(run);
    stream->Write(request);
  }

  bool Read() const {
    v1::WatchResponse response;
    return stream->Read(&response);
  }

  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReaderWriter<v1::WatchRequest, v1::WatchResponse>> stream;
};

TEST_F(WatchTest, NothingPilesUpForASilentClientAndAStoppingDaemonEndsItsStream) {
  const RawWatch watch(Must(Connection::To(server_->address(), "it", "")), "run");
  EXPECT_TRUE(watch.Read());
  for (const char* name : {"a", "b"}) ASSERT_OK(SaveWhole(name, {Make("w", {2})}));
  server_.reset();
  EXPECT_FALSE(watch.Read());
  // Not cancelled, as it would be once the shutdown had waited for it in vain.
  EXPECT_THAT(watch.stream->Finish().error_message(), ::testing::HasSubstr("is stopping"));
}

TEST_F(WatchTest, ADaemonRefusesAnUnfitNameAndTooManyRuns) {
  const Connection connection = Must(Connection::To(server_->address(), "it", ""));
  EXPECT_EQ(RawWatch(connection, "../run").stream->Finish().error_code(), grpc::INVALID_ARGUMENT);
  std::list<RawWatch> watches;
  for (int run = 0; run < 1024; ++run)
    ASSERT_TRUE(watches.emplace_back(connection, std::to_string(run)).Read());
  EXPECT_EQ(RawWatch(connection, "more").stream->Finish().error_code(), grpc::RESOURCE_EXHAUSTED);
  EXPECT_TRUE(watches.emplace_back(connection, "0").Read());
  watches.erase(std::next(watches.begin()));
  EXPECT_TRUE(Eventually([&] { return RawWatch(connection, "more").Read(); }));
}

class FixedWatch : public CommitWatch {
 public:
  explicit FixedWatch(bool has_news) : has_news_(has_news) {}
  bool Wait(absl::Duration /*limit*/) override { return has_news_; }

 private:
  const bool has_news_;
};

TEST_F(WatchTest, NewsBringsALookForwardAndNoneIsNeededForOne) {
  run_ = Must(MakeBackend(root_ / "run", {}));
  const auto poll = [&](bool has_news, int looks) {
    FixedWatch watch(has_news);
    return Poll(*run_, watch, {.timeout = absl::Seconds(30)},
                [&]() -> absl::StatusOr<bool> { return --looks == 0; });
  };
  // At Poll's own pace, these would take a quarter of an hour.
  EXPECT_OK(poll(true, 1000));
  EXPECT_OK(poll(false, 3));
}

TEST_F(WatchTest, EndlessNewsDoesNotKeepAWaitFromItsTimeout) {
  FixedWatch watch(true);
  EXPECT_THAT(
      Poll(*Must(MakeBackend(root_ / "run", {})), watch, {.timeout = absl::Milliseconds(20)},
           []() -> absl::StatusOr<bool> { return false; }),
      Fails(Code::kDeadlineExceeded, "no new checkpoint"));
}

}  // namespace
}  // namespace tiepoint::testing
