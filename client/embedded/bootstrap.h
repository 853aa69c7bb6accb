#ifndef TIEPOINT_CLIENT_EMBEDDED_BOOTSTRAP_H_
#define TIEPOINT_CLIENT_EMBEDDED_BOOTSTRAP_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/embedded/embedded_server.h"
#include "client/session/session.h"
#include "rpc/connection.h"
#include "tiepoint/client/options.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

v1::Retention RetentionOf(const JobOptions& options);

// How a rank finds its coordinator, which rank 0 first starts where there is no daemon.
struct Bootstrap {
  // Calls options.broadcast exactly once, whatever fails, so that no other rank waits in vain.
  static absl::StatusOr<Bootstrap> Connect(std::string_view target, const JobOptions& options);
  // For any rank of a job whose coordinator runs already. `invitation` is serialised.
  static absl::StatusOr<Bootstrap> Accept(std::string_view target, const JobOptions& options,
                                          const std::string& invitation);

  // Joins the job, and starts this host's writer if the coordinator asks for one.
  absl::StatusOr<std::unique_ptr<Session>> Join(const JobOptions& options);
  // Sets `server` to a writer for rank 0, or warns why this host cannot have one.
  void StartWriter(const JobOptions& options);

  std::unique_ptr<EmbeddedServer> server;
  v1::Invitation invitation;
  Connection connection;
  v1::Join join;
  Session::Peer peer = Session::Peer::kDaemon;
  v1::Retention retention;
  std::string target;
  // The token of rank 0's server. Empty if there is a daemon.
  std::string token;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_EMBEDDED_BOOTSTRAP_H_
