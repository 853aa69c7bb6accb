#ifndef TIEPOINT_KEEPER_PEERS_PEER_SERVER_H_
#define TIEPOINT_KEEPER_PEERS_PEER_SERVER_H_

#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "base/status_macros.h"
#include "grpcpp/impl/service_type.h"
#include "grpcpp/server.h"
#include "rpc/wire.h"
#include "server/access.h"
#include "server/options.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// Where a keeper answers for one job. It has random tokens of its own, which only the job's other
// keepers and the next job learn.
class PeerServer {
 public:
  PeerServer();

  // Listens on loopback if `host` is that, and otherwise on every interface. The services must
  // outlive this or Stop.
  absl::Status Start(const std::string& host, std::span<grpc::Service* const> services);
  // Returns once no call is being answered.
  void Stop();

  // How to reach this keeper, once Start has succeeded. Its `ranks` are not set.
  const v1::Keeper& keeper() const { return keeper_; }

  // For the services. `answer` returns an absl::StatusOr of the response.
  template <typename Response, typename Answer>
  grpc::Status Serve(const grpc::ServerContext* context, Access needed, Response* response,
                     Answer answer) const {
    return WithAccess(access_, context, needed, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(*response, answer());
      return absl::OkStatus();
    });
  }

 private:
  ServerOptions access_;  // of which only the tokens count
  v1::Keeper keeper_;
  std::unique_ptr<grpc::Server> server_;
};

// This host's address on the route to `other`. If `other` is this host, the name that it gives.
std::string OwnHostTowards(const Address& other);

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_PEERS_PEER_SERVER_H_
