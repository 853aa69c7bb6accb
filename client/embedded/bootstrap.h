#ifndef TIEPOINT_CLIENT_EMBEDDED_BOOTSTRAP_H_
#define TIEPOINT_CLIENT_EMBEDDED_BOOTSTRAP_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/options.h"
#include "client/session/session.h"
#include "rpc/connection.h"
#include "server/server.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// How a rank finds its coordinator. This is the one place where the client uses the server: for a
// folder or bucket target, rank 0 starts one, and the first rank of each other host starts a
// writer.
struct Bootstrap {
  // Calls options.broadcast exactly once, whatever fails, so that no other rank waits in vain.
  static absl::StatusOr<Bootstrap> Connect(std::string_view target, const JobOptions& options);

  // Sets `server` to a writer for rank 0, or warns why this host cannot have one.
  void StartWriter(const ConnectOptions& options);

  std::unique_ptr<Server> server;
  Connection connection;
  v1::Join join;
  Session::Peer peer = Session::Peer::kDaemon;
  v1::Retention retention;
  std::string target;
  // Unless there is a daemon.
  std::string token;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_EMBEDDED_BOOTSTRAP_H_
