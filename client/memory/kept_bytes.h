#ifndef TIEPOINT_CLIENT_MEMORY_KEPT_BYTES_H_
#define TIEPOINT_CLIENT_MEMORY_KEPT_BYTES_H_

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/memory/kept_buffer.h"
#include "shard/plan/load_plan.h"
#include "store/format/verify.h"
#include "tiepoint/v1/offer.pb.h"

namespace tiepoint {

// The tensors of a checkpoint that is not written yet. What a load wants from a place in its files
// is read from the buffers of the ranks that held it. Threads may share it.
class KeptBytes {
 public:
  // `rank` is the reader's, and spreads the readers over the replicas.
  KeptBytes(v1::Directory directory, int rank, Transport transport, absl::Duration limit);

  const v1::Directory& directory() const { return directory_; }
  // kDataLoss as for KeptBuffer.
  absl::Status Fill(std::span<const Want> wants, const ProgressFn& progress) const;

 private:
  // Wants whose file is a rank's buffer, and whose tensor is a region.
  struct Restated {
    std::vector<Want> wants;
    std::deque<Fragment> fragments;
  };

  absl::Status Restate(const Want& want, Restated& out) const;
  void Add(Fragment fragment, const v1::Directory::Region& region, Restated& out) const;
  absl::StatusOr<const KeptBuffer*> BufferOf(int rank) const;

  const v1::Directory directory_;
  const int rank_;
  const Transport transport_;
  const absl::Duration limit_;
  absl::flat_hash_map<std::pair<int, int64_t>, const v1::Directory::Tensor*> by_place_;
  absl::flat_hash_map<int, const v1::Keeper*> keeper_of_;

  mutable absl::Mutex mutex_;
  mutable std::map<const v1::Keeper*, Connection> connections_ ABSL_GUARDED_BY(mutex_);
  mutable std::map<int, KeptBuffer> buffers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_MEMORY_KEPT_BYTES_H_
