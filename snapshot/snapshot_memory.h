#ifndef TIEPOINT_SNAPSHOT_SNAPSHOT_MEMORY_H_
#define TIEPOINT_SNAPSHOT_SNAPSHOT_MEMORY_H_

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <stop_token>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/posix.h"
#include "snapshot/buffer.h"
#include "snapshot/snapshot_image.h"
#include "tiepoint/v1/keeper.pb.h"

namespace tiepoint {

// The memory that one rank shares with its keeper: two buffers for snapshots, and a page that says
// which snapshot each holds. So a snapshot costs no message to the keeper. In the rank, threads may
// work on different buffers at once. In the keeper, they may share it.
class SnapshotMemory {
 public:
  static constexpr int kBuffers = 2;

  // For the rank.
  static absl::StatusOr<std::unique_ptr<SnapshotMemory>> Create();
  std::vector<int> descriptors() const;
  // What a rank's snapshots need.
  struct Need {
    int64_t bytes = 0;
    // How many of the buffers, from the first on, are to have that many bytes.
    int buffers = kBuffers;
    // The bytes that the keeper is yet to take for parity.
    int64_t parity = 0;
  };
  // Grows the buffers as `need` says, except the buffer `in_use`. kResourceExhausted, with the
  // sizes, if the host or the container lacks them.
  absl::Status Reserve(Need need, int in_use = -1, const std::stop_token& stop = {});
  absl::Status CheckRoomFor(Need need) const;
  absl::Status Pin(const std::shared_ptr<DeviceCopier>& copier, const std::stop_token& stop);
  // Marks the buffer as holding nothing, and returns it. This and Publish give kAborted once the
  // keeper has taken the buffers.
  absl::StatusOr<SnapshotBuffer*> Invalidate(int buffer);
  // `record` is where the v1::SnapshotRecord lies in the buffer.
  absl::Status Publish(int buffer, uint64_t number, ByteRange record);
  // Marks the buffer as holding nothing, unless the keeper has taken it.
  void Drop(int buffer);
  void Note(const v1::SavesSoFar& saves);

  // For the keeper.
  static absl::StatusOr<std::unique_ptr<SnapshotMemory>> Adopt(std::vector<Descriptor> descriptors);
  // Unlike a socket, this is not fooled by children that the rank has forked.
  bool RankLives() const;
  // From now on the rank changes no whole snapshot. Returns the number of each, or 0.
  std::array<uint64_t, kBuffers> TakeBuffers();
  v1::SavesSoFar Saves() const;
  // The number of each whole snapshot, or 0. Until they are taken, the rank may write over them, so
  // what was read of one holds only if it is still here afterwards.
  std::array<uint64_t, kBuffers> Held() const;
  // kNotFound if it is not held.
  absl::StatusOr<SnapshotImage> Read(uint64_t number);
  // Frees the pages of a rank that has gone, which its children may still have open, apart from
  // those of these snapshots.
  void FreeAllBut(std::span<const uint64_t> numbers);

 private:
  struct Page;
  struct Buffer {
    Descriptor fd;
    std::unique_ptr<SnapshotBuffer> written;  // in the rank
  };

  SnapshotMemory() = default;
  Page& page() const;

  Descriptor page_fd_;
  Mapping page_;
  std::array<Buffer, kBuffers> buffers_;

  absl::Mutex mutex_;
  // In the keeper.
  std::array<std::shared_ptr<const SnapshotImage::Pages>, kBuffers> mapped_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_SNAPSHOT_SNAPSHOT_MEMORY_H_
