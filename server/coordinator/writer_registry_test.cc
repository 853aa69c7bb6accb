#include "server/coordinator/writer_registry.h"

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>

#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "gtest/gtest.h"
#include "rpc/protocol.h"
#include "store/folder/folder_storage.h"
#include "store/shared_file_probe.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

// Stands for a writer's stream.
struct WriterOutbox : Outbox<v1::EnlistResponse> {
  void Send(v1::EnlistResponse response) override {
    if (response.has_challenge()) {
      shared_path = response.challenge().shared_path();
      challenged.Notify();
    }
    if (!response.has_enlisted()) return;
    if (beat_ms.exchange(response.enlisted().beat_ms()) == 0) enlisted.Notify();
  }
  void Close(const absl::Status& /*status*/) override {}

  std::string shared_path;
  std::atomic<int64_t> beat_ms = 0;
  absl::Notification challenged;
  absl::Notification enlisted;
};

// Time passes only by Tick.
class WriterRegistryTest : public ::testing::Test {
 protected:
  void Enlist() {
    auto outbox = std::make_shared<WriterOutbox>();
    WriterRegistry::Stream& stream = streams_.emplace_back(outbox, registry_, "");
    v1::EnlistRequest request;
    request.mutable_hello()->set_address("127.0.0.1:1");
    request.mutable_hello()->set_window_size(options_.window_size);
    request.mutable_hello()->set_protocol(kProtocol);
    EXPECT_OK(stream.Receive(request));
    EXPECT_TRUE(outbox->challenged.WaitForNotificationWithTimeout(absl::Seconds(30)));
    EXPECT_OK(SharedFileProbe::WriteSecondHalf(*options_.storage, outbox->shared_path));
    request.mutable_proof();
    EXPECT_OK(stream.Receive(request));
    EXPECT_TRUE(outbox->enlisted.WaitForNotificationWithTimeout(absl::Seconds(30)));
  }

  const TempFolder root_;
  const ServerOptions options_{.storage = Must(OpenFolderStorage(root_.path())),
                               .writes = false,
                               .writer_grace = absl::Seconds(1)};
  Writer own_{options_, nullptr};
  WriterRegistry registry_{options_, own_};
  std::deque<WriterRegistry::Stream> streams_;
};

TEST_F(WriterRegistryTest, AFewWritersHaveTheUsualGrace) {
  Enlist();
  registry_.Tick(options_.writer_grace);
  EXPECT_EQ(registry_.Present().size(), 1);
  registry_.Tick(absl::Milliseconds(1));
  EXPECT_TRUE(registry_.Present().empty());
}

TEST_F(WriterRegistryTest, ManyWritersBeatLessOftenAndMayMissABeatEvenAfterTheOthersHaveGone) {
  while (streams_.size() < 64) Enlist();
  while (streams_.size() > 1) streams_.pop_back();
  Enlist();
  streams_.pop_back();
  const absl::Duration longest_beat = WriterRegistry::BeatAmong(64);
  ASSERT_GT(2 * longest_beat, options_.writer_grace);
  registry_.Tick(2 * longest_beat);
  EXPECT_EQ(registry_.Present().size(), 1);
  registry_.Tick(longest_beat);
  EXPECT_TRUE(registry_.Present().empty());
}

}  // namespace
}  // namespace tiepoint::testing
