#ifndef TIEPOINT_CLIENT_RENDEZVOUS_H_
#define TIEPOINT_CLIENT_RENDEZVOUS_H_

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/connection.h"
#include "client/options.h"
#include "server/server.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// How a rank finds its coordinator. This is the one place where the client uses the server: for a
// folder target, rank 0 starts one.
struct Rendezvous {
  // Calls options.broadcast exactly once, whatever fails, so that no other rank waits in vain.
  static absl::StatusOr<Rendezvous> Meet(std::string_view target, const JobOptions& options);

  std::unique_ptr<Server> server;
  Connection connection;
  v1::Join join;
  bool server_may_be_starting = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_RENDEZVOUS_H_
