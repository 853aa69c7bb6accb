#ifndef TIEPOINT_KEEPER_PEERS_HOLDINGS_H_
#define TIEPOINT_KEEPER_PEERS_HOLDINGS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "snapshot/keeper_socket.h"
#include "snapshot/snapshot_image.h"
#include "snapshot/snapshot_memory.h"

namespace tiepoint {

// The snapshots of one job on this host: those of the host's own ranks, and those that have been
// rebuilt here for the ranks of a lost host. Threads may share it.
class Holdings {
 public:
  using Images = std::map<int, SnapshotImage>;  // by rank

  Holdings() = default;
  Holdings(const Holdings&) = delete;
  Holdings& operator=(const Holdings&) = delete;
  // Frees the pages of the ranks that have gone.
  ~Holdings();

  // `socket` must last until HangUp.
  void Add(int rank, std::shared_ptr<SnapshotMemory> memory, const KeeperSocket& socket);
  void HangUp(int rank);
  void TellRanks(const v1::KeeperMessage& message) const;
  // Null for a rank of another host.
  std::shared_ptr<SnapshotMemory> MemoryOf(int rank) const;

  // The snapshots that all of the host's own ranks have, as SnapshotMemory::Held.
  std::vector<uint64_t> Held() const;
  // kNotFound unless `snapshot` is among Held().
  absl::Status CheckHeld(uint64_t snapshot) const;

  // The job's term, as its newest snapshot records it, or 0.
  int64_t Term() const;

  void AddRebuilt(uint64_t snapshot, int rank, SnapshotImage image);
  // The images of a snapshot, for the host's own ranks and for those that were rebuilt here.
  absl::StatusOr<Images> Read(uint64_t snapshot) const;

 private:
  struct Rank {
    std::shared_ptr<SnapshotMemory> memory;
    const KeeperSocket* socket;
  };

  mutable absl::Mutex mutex_;
  std::map<int, Rank> ranks_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Images> rebuilt_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_PEERS_HOLDINGS_H_
