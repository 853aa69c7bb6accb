#ifndef TIEPOINT_CLIENT_LOAD_BLOCK_READER_H_
#define TIEPOINT_CLIENT_LOAD_BLOCK_READER_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/posix.h"
#include "client/load/read_ring.h"
#include "shard/plan/load_plan.h"
#include "store/format/stored_checkpoint.h"

namespace tiepoint {

struct ReadPace {
  // For a file system, past its cache.
  static ReadPace Direct();
  // For bytes that are in this host's memory already.
  static ReadPace Cached();
  static ReadPace Objects();

  Caching caching;
  int workers;
  int64_t read_size;
};

// Fills some fragments from the blocks of a checkpoint's files, a chunk at a time.
class BlockReader {
 public:
  // The arguments must outlive it.
  BlockReader(const StoredCheckpoint& stored, std::span<const Want> wants, ReadPace pace);

  ChunkNeeds Needs() const;
  // `ring` is null, or was made for Needs(). It adds the bytes that are filled to `done`.
  absl::Status Read(ReadRing* ring, std::atomic<int64_t>& done,
                    const std::function<absl::Status()>& poll) const;

 private:
  const StoredCheckpoint& stored_;
  const std::span<const Want> wants_;
  const ReadPace pace_;
  const int64_t chunk_size_;
  std::vector<std::vector<PlannedRead>> by_chunk_;
};

// Memory to read into on the way to `wants`: a device's pinned memory if any want is on a device,
// and otherwise `own`.
absl::StatusOr<std::span<std::byte>> ReadBuffersFor(std::span<const Want> wants, int64_t size,
                                                    Mapping& own);

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_LOAD_BLOCK_READER_H_
