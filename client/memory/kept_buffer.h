#ifndef TIEPOINT_CLIENT_MEMORY_KEPT_BUFFER_H_
#define TIEPOINT_CLIENT_MEMORY_KEPT_BUFFER_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/posix.h"
#include "rpc/connection.h"
#include "shard/geometry/runs.h"
#include "tiepoint/client/options.h"
#include "tiepoint/v1/offer.pb.h"

namespace tiepoint {

// One rank's snapshot at its keeper. Whatever keeps it from being read gives kDataLoss. Threads may
// share it.
class KeptBuffer {
 public:
  // `limit` is the longest that the keeper may take to answer.
  static absl::StatusOr<KeptBuffer> Open(const Connection& keeper, uint64_t snapshot, int rank,
                                         Transport transport, absl::Duration limit);

  int64_t size() const { return opened_.size(); }
  int64_t block_size() const { return opened_.block_size(); }
  // Whether the buffer is mapped into this process.
  bool is_mapped() const { return !mapping_.bytes().empty(); }

  // Shows whole blocks to `use`, and fails unless they were right. They come by way of `scratch`,
  // which may be empty if it is mapped.
  absl::Status Read(ByteRange blocks, std::span<std::byte> scratch,
                    absl::FunctionRef<absl::Status(const std::byte*)> use) const;

 private:
  KeptBuffer() = default;

  absl::Status Fetch(int64_t offset, std::span<std::byte> out) const;
  absl::Status Check(int64_t offset, std::span<const std::byte> bytes) const;

  Connection keeper_;
  v1::BufferRequest request_;
  absl::Duration limit_;
  v1::OpenBufferResponse opened_;
  Mapping mapping_;
};

// `cause` as the kDataLoss of a snapshot that cannot be read. A success stays one.
absl::Status SnapshotLost(const absl::Status& cause);

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_MEMORY_KEPT_BUFFER_H_
