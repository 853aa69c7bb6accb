#include "snapshot/snapshots.h"

#include <unistd.h>

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/synchronization/notification.h"
#include "gtest/gtest.h"
#include "snapshot/snapshot_memory.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

class SnapshotsTest : public ::testing::Test {
 protected:
  SnapshotsTest() {
    Memory later(&late_);
    later.copy_later = true;
    state_.model.Add("early", Tensor::Whole(DType::kI64, {1}, &early_));
    state_.model.Add("late", Tensor::Whole(DType::kI64, {1}, later));
    save_ = Must(PreparedSave::Of("a", state_, {}, {}));
  }

  static int64_t ValueOf(const PreparedSave& save, int fragment) {
    return *reinterpret_cast<const int64_t*>(
        save.declaration.fragments[fragment].view.memory.address);
  }

  int64_t early_ = 1;
  int64_t late_ = 2;
  State state_;
  PreparedSave save_;
  Snapshots snapshots_{MakePrivateCustody(), [](std::string_view, const std::string&) {}};
};

TEST_F(SnapshotsTest, ASaveWorksFromACopyOfWhichSomeIsMadeInTheBackground) {
  absl::Notification may_end;
  const SaveOptions options{.on_copied = [&] {
    may_end.WaitForNotification();
    return absl::OkStatus();
  }};
  const Snapshots::Copied copied =
      Must(snapshots_.Take(state_, save_, Custody::Use::kSave, options));
  early_ = -1;
  EXPECT_THAT(snapshots_.AwaitCopies({.interrupted = [] { return true; }}),
              Fails(absl::StatusCode::kCancelled));
  may_end.Notify();
  EXPECT_OK(copied.get());
  late_ = -2;
  EXPECT_EQ(ValueOf(save_, 0), 1);
  EXPECT_EQ(ValueOf(save_, 1), 2);
}

TEST_F(SnapshotsTest, AFailureOfTheLateCopiesReachesTheSave) {
  const SaveOptions options{.on_copied = [] { return absl::InternalError("it has changed"); }};
  EXPECT_THAT(Must(snapshots_.Take(state_, save_, Custody::Use::kSave, options)).get(),
              Fails(absl::StatusCode::kInternal));
}

TEST_F(SnapshotsTest, WithoutAKeeperASnapshotIsRefused) {
  EXPECT_THAT(snapshots_.Take(state_, save_, Custody::Use::kRescue, {}),
              Fails(absl::StatusCode::kFailedPrecondition, "rescue"));
}

TEST_F(SnapshotsTest, AKeeperFindsWhatWasPublishedAndThenLocksTheRankOut) {
  const auto rank = Must(SnapshotMemory::Create());
  ASSERT_OK(rank->Reserve({.bytes = 1 << 20}));
  SnapshotBuffer* buffer = Must(rank->Invalidate(1));
  const std::span<std::byte> bytes = buffer->bytes();
  Packer packer;
  ASSERT_OK(packer.Pack(save_.declaration.fragments, true, [&](int64_t) { return buffer; }));
  ASSERT_OK(packer.Complete());
  v1::SnapshotRecord record = RecordOf(save_);
  for (int i = 0; i < 2; ++i)
    record.set_offsets(i, save_.declaration.fragments[i].view.memory.address - bytes.data());
  const auto size = static_cast<int>(record.ByteSizeLong());
  ASSERT_TRUE(record.SerializeToArray(&bytes[4096], size));
  ASSERT_OK(rank->Publish(1, 7, {4096, 4096 + size}));

  std::vector<Descriptor> descriptors;
  for (const int fd : rank->descriptors()) descriptors.emplace_back(dup(fd));
  const auto keeper = Must(SnapshotMemory::Adopt(std::move(descriptors)));
  EXPECT_EQ(keeper->TakeBuffers(), (std::array<uint64_t, 2>{0, 7}));
  rank->Drop(1);
  EXPECT_THAT(rank->Invalidate(1), Fails(absl::StatusCode::kAborted));
  EXPECT_EQ(ValueOf(Must(Must(keeper->Read(7)).ToSave()), 1), 2);
}

}  // namespace
}  // namespace tiepoint::testing
