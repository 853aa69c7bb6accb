#ifndef TIEPOINT_CLIENT_SENDER_H_
#define TIEPOINT_CLIENT_SENDER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "client/connection.h"
#include "rpc/client_stream.h"
#include "shard/checksum.h"
#include "shard/fragment.h"
#include "shard/slice_copy.h"
#include "store/posix.h"
#include "tiepoint/v1/coordinator.pb.h"
#include "tiepoint/v1/writer.pb.h"

namespace tiepoint {

// A rank's way to the writer, kept from save to save.
struct WriterLink {
  // Not the coordinator's, so that no control message queues behind payload.
  Connection connection;
  int rank = 0;
  std::string pool_secret;
  Mapping pool;  // empty if the bytes go over gRPC
};

// A rank's share of one attempt: it answers the writer's asks, and while there are none, digests
// the copies that it is to witness. It works in short steps on the caller's thread.
class Sender {
 public:
  enum class Step { kWorked, kIdle, kDone };

  // All but the assignment must outlive it. The doorbell rings when an idle sender has work again.
  Sender(WriterLink& link, Doorbell& doorbell, std::span<const Fragment> fragments,
         v1::Assignment assignment);

  absl::StatusOr<Step> Advance();

  // Complete once Advance has said kDone.
  const v1::Report& report() const { return report_; }

 private:
  absl::Status Handle(const v1::TransferResponse& response);
  absl::Status Answer(const v1::Ask& ask, v1::Answer& answer);
  absl::Status Witness();
  absl::StatusOr<const Fragment*> FragmentAt(int number) const;

  WriterLink& link_;
  const std::span<const Fragment> fragments_;
  const v1::Assignment assignment_;
  std::unique_ptr<ClientStream<v1::TransferRequest, v1::TransferResponse>> stream_;
  SliceCopier copier_;
  v1::Report report_;
  // Of the fragment that is being witnessed.
  SparseDigest digest_;
  int64_t digested_ = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_SENDER_H_
