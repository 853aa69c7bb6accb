#ifndef TIEPOINT_CLIENT_EMBEDDED_EMBEDDED_SERVER_H_
#define TIEPOINT_CLIENT_EMBEDDED_EMBEDDED_SERVER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "rpc/wire.h"
#include "tiepoint/client/options.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

class SaveStatusWriter;
class Server;

// The server that a rank runs in its own process where the target is a folder or a bucket. This is
// the one place where the client uses server/.
class EmbeddedServer {
 public:
  // For rank 0. Says in the invitation how to reach it.
  static absl::StatusOr<std::unique_ptr<EmbeddedServer>> StartCoordinator(
      const std::string& root, const JobOptions& options, v1::Invitation& invitation);
  // For the first rank of each other host. Returns once the writer has registered with rank 0.
  static absl::StatusOr<std::unique_ptr<EmbeddedServer>> StartWriter(const std::string& root,
                                                                     const JobOptions& job,
                                                                     const Address& coordinator,
                                                                     const std::string& token);

  explicit EmbeddedServer(std::unique_ptr<Server> server);
  ~EmbeddedServer();

  // No rank is connected or expected.
  bool Deserted() const;

 private:
  std::unique_ptr<Server> server_;
  std::unique_ptr<SaveStatusWriter> status_;  // of a coordinator
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_EMBEDDED_EMBEDDED_SERVER_H_
