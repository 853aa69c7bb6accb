#ifndef TIEPOINT_KEEPER_OFFER_OFFER_SERVICE_H_
#define TIEPOINT_KEEPER_OFFER_OFFER_SERVICE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "keeper/peers/holdings.h"
#include "keeper/peers/peer_server.h"
#include "keeper/peers/peers.h"
#include "rpc/shared_memory.h"
#include "tiepoint/v1/offer.grpc.pb.h"

namespace tiepoint {

// A keeper's part in serving a snapshot to the next job. Threads may share it.
class OfferService final : public v1::OfferService::Service {
 public:
  // The arguments must outlive it.
  OfferService(const PeerServer& server, Peers& peers, const Holdings& holdings)
      : server_(server), peers_(peers), holdings_(holdings) {}

  // On the keeper that stands in for rank 0. Has `hosts` scan the snapshot, which their ranks must
  // no longer be able to change, and keeps its directory. `save` is rank 0's.
  absl::StatusOr<v1::Offer> Make(uint64_t snapshot, const v1::Save& save,
                                 std::span<const int> hosts, absl::Duration limit,
                                 const Peers::Poll& poll);

  grpc::Status Scan(grpc::ServerContext* context, const v1::ScanRequest* request,
                    v1::ScanResponse* response) override;
  grpc::Status GetDirectory(grpc::ServerContext* context, const v1::DirectoryRequest* request,
                            v1::DirectoryResponse* response) override;
  grpc::Status OpenBuffer(grpc::ServerContext* context, const v1::BufferRequest* request,
                          v1::OpenBufferResponse* response) override;
  grpc::Status ReadBuffer(grpc::ServerContext* context, const v1::BufferRequest* request,
                          v1::ReadBufferResponse* response) override;

 private:
  struct Buffer {
    std::shared_ptr<const SnapshotImage::Pages> pages;
    v1::OpenBufferResponse opened;
  };

  absl::StatusOr<v1::ScanResponse> ScanAll(uint64_t snapshot);
  absl::StatusOr<const Buffer*> Find(const v1::BufferRequest& request) const;

  const PeerServer& server_;
  Peers& peers_;
  const Holdings& holdings_;

  mutable absl::Mutex mutex_;
  std::map<std::string, v1::DirectoryResponse> directories_
      ABSL_GUARDED_BY(mutex_);  // by snapshot id
  // By snapshot and rank. None is ever changed or removed.
  std::map<std::pair<uint64_t, int>, Buffer> buffers_ ABSL_GUARDED_BY(mutex_);
  // After the buffers, so that it ends before their descriptors are closed.
  std::unique_ptr<FdServer> fd_server_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_OFFER_OFFER_SERVICE_H_
