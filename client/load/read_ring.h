#ifndef TIEPOINT_CLIENT_LOAD_READ_RING_H_
#define TIEPOINT_CLIENT_LOAD_READ_RING_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "shard/geometry/runs.h"

namespace tiepoint {

// What one rank will read of a checkpoint that is cut into `count` chunks of at most `size` bytes.
struct ChunkNeeds {
  struct Need {
    int64_t chunk = 0;
    ByteRange range;  // within it
  };

  int64_t count = 0;
  int64_t size = 0;
  std::vector<Need> needs;  // ascending, and one for a chunk at most
};

// Lets the ranks of a host read and check only once what several of them need, as with columns or
// replicas. Whoever comes to such a chunk first reads it into a slot of their shared memory.
//
// A slot is used again only when every rank that wanted its chunk has said that it is done. So a
// rank that freezes or dies can make the others read for themselves, and can do no other harm.
// Threads may share it.
class ReadRing {
 public:
  static int64_t MemoryFor(const ChunkNeeds& needs);

  // `memory` was all zeros at first, and must outlive the ring. No rank may use its ring before all
  // have made theirs. When the others have done nothing for `patience`, a rank stops waiting until
  // they do something.
  ReadRing(std::span<std::byte> memory, ChunkNeeds needs,
           absl::Duration patience = absl::Seconds(2));
  ReadRing(const ReadRing&) = delete;
  ReadRing& operator=(const ReadRing&) = delete;
  // Gives up the chunks that were not used.
  ~ReadRing();

  // Call it once for each need, beginning them in order. It calls `use` with the chunk's memory,
  // of which the needed range is valid, or with nothing if the rank must read for itself. Before
  // that it may call `read`, to fill a range of the chunk with checked bytes.
  absl::Status Use(size_t need,
                   absl::FunctionRef<absl::Status(ByteRange, std::span<std::byte>)> read,
                   absl::FunctionRef<absl::Status(std::span<const std::byte>)> use);

 private:
  struct Board;
  struct Chunk;

  // Claim returns the slot that this thread is to fill, and AwaitFilled the slot that has been
  // filled. Each returns -1 if there is none.
  int Claim(int64_t number);
  int AwaitFilled(Chunk& chunk);
  int TakeSlot(int64_t number);
  void FreeSlot(int slot);
  void NoteChange();
  void Release(size_t need);
  std::span<std::byte> BytesOf(int slot) const;

  const ChunkNeeds needs_;
  const absl::Duration patience_;
  const std::span<std::byte> slots_;
  Board& board_;
  const std::span<Chunk> chunks_;
  std::vector<std::atomic<bool>> is_released_;  // by need
  // Board::changes when this rank last waited in vain.
  std::atomic<int64_t> gave_up_at_ = -1;
  // Needs claim in their order, so that later chunks do not take all slots.
  absl::Mutex mutex_;
  size_t claimed_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_LOAD_READ_RING_H_
