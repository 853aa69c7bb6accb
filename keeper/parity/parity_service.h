#ifndef TIEPOINT_KEEPER_PARITY_PARITY_SERVICE_H_
#define TIEPOINT_KEEPER_PARITY_PARITY_SERVICE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "keeper/parity/exposure.h"
#include "keeper/parity/stripe.h"
#include "keeper/peers/holdings.h"
#include "keeper/peers/peer_server.h"
#include "keeper/peers/peers.h"
#include "tiepoint/v1/parity.grpc.pb.h"

namespace tiepoint {

// A keeper's part in protecting the snapshots of its group. It has a stripe for each snapshot that
// its own ranks hold, so two at most. Threads may share it.
class ParityService final : public v1::ParityService::Service {
 public:
  // The references must outlive the service. `on_protected` is called for each snapshot that all
  // hosts have parity for, before the ranks are told.
  ParityService(const PeerServer& server, Peers& peers, const Holdings& holdings,
                std::function<void()> on_protected)
      : server_(server),
        peers_(peers),
        holdings_(holdings),
        on_protected_(std::move(on_protected)) {}

  // The last snapshot that all hosts had parity for, or 0.
  uint64_t last_protected() const;
  // The snapshots that this host has parity for, and its own bytes too.
  std::vector<uint64_t> WithParity() const;
  absl::StatusOr<std::shared_ptr<const Stripe>> StripeOf(uint64_t snapshot) const;
  // Frees all parity. Call it once nothing is left to protect.
  void FreeAll();

  grpc::Status Describe(grpc::ServerContext* context, const v1::DescribeRequest* request,
                        v1::DescribeResponse* response) override;
  grpc::Status Expose(grpc::ServerContext* context, const v1::ExposeRequest* request,
                      v1::Exposed* response) override;
  grpc::Status Protect(grpc::ServerContext* context, const v1::ProtectRequest* request,
                       v1::Done* response) override;
  grpc::Status Settle(grpc::ServerContext* context, const v1::KeeperMessage::Protection* request,
                      v1::Done* response) override;
  grpc::Status Read(grpc::ServerContext* context, const v1::PieceRequest* request,
                    v1::Piece* response) override;
  grpc::Status Rebuild(grpc::ServerContext* context, const v1::PieceRequest* request,
                       v1::Piece* response) override;

 private:
  absl::StatusOr<v1::Exposed> ExposeOwn(const v1::ExposeRequest& request);
  absl::StatusOr<v1::Done> ComputeStripe(const v1::ProtectRequest& request);

  const PeerServer& server_;
  Peers& peers_;
  const Holdings& holdings_;
  const std::function<void()> on_protected_;
  // Held while a stripe is computed, and taken before mutex_.
  absl::Mutex computing_;

  mutable absl::Mutex mutex_;
  // By rank: the layout that was last described, and its fragments that are not exposed.
  std::map<int, uint64_t> layouts_ ABSL_GUARDED_BY(mutex_);
  std::map<int, std::set<int>> replicated_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::shared_ptr<const ExposedBytes>> exposed_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::shared_ptr<const Stripe>> stripes_ ABSL_GUARDED_BY(mutex_);
  // Fresh pages are slow to get, so these are used again once no stripe has them.
  std::vector<std::shared_ptr<SnapshotBuffer>> memories_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_protected_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_PARITY_PARITY_SERVICE_H_
