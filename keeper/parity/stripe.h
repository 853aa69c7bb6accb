#ifndef TIEPOINT_KEEPER_PARITY_STRIPE_H_
#define TIEPOINT_KEEPER_PARITY_STRIPE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "keeper/parity/group.h"
#include "keeper/peers/peers.h"
#include "snapshot/buffer.h"
#include "snapshot/snapshot_image.h"
#include "tiepoint/v1/parity.pb.h"

namespace tiepoint {

// This host's parity of one snapshot. It is moved and checked in *pieces* of a chunk. Once it has
// been computed, threads may share it.
class Stripe {
 public:
  // `peers` must outlive it.
  Stripe(Peers& peers, v1::ProtectRequest request, std::shared_ptr<SnapshotBuffer> memory);

  const std::shared_ptr<SnapshotBuffer>& memory() const { return memory_; }

  // kResourceExhausted, with the sizes, if the host lacks the memory.
  absl::Status Compute();

  // One piece of a lost host's exposed bytes, which lies in the chunk that this stripe covers.
  // kDataLoss unless it comes out as it went in.
  absl::StatusOr<v1::Piece> Rebuild(int lost_host, int64_t offset) const;
  // The snapshot of one of that host's ranks, from the stripes of all the others.
  absl::StatusOr<SnapshotImage> RebuildRank(int lost_host, int rank, const Peers::Poll& poll) const;

 private:
  // Of the piece at this offset of a chunk.
  int64_t PieceSize(int64_t at) const;
  // Fetches a checked piece into `out`, followed by zeros, and returns its checksum.
  absl::StatusOr<uint64_t> Fetch(int owner, int64_t at, std::span<std::byte> out) const;

  Peers& peers_;
  const v1::ProtectRequest request_;
  const std::shared_ptr<SnapshotBuffer> memory_;
  const int self_;
  const Group group_;
  int64_t chunk_size_ = 0;
  std::map<int, std::vector<uint64_t>> checksums_;  // by owner and piece
};

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_PARITY_STRIPE_H_
