#ifndef TIEPOINT_SERVER_SERVER_H_
#define TIEPOINT_SERVER_SERVER_H_

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/options.h"
#include "tiepoint/v1/admin.pb.h"

namespace tiepoint {

// The coordinator, writer, reader and admin services on one port: the daemon, and equally what
// rank 0 runs for a folder or bucket target. With ServerOptions::writer_of, the writer alone.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(ServerOptions options);

  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  // Drops the saves under way, lets commits that have begun finish, and stops.
  ~Server();

  // With the port that it got.
  const Address& address() const;

  // Whether no rank is connected or expected.
  bool Deserted() const;
  // Of a writer: as WriterRegistration::state.
  absl::Status Registered() const;
  std::vector<v1::SaveProgress> Saves() const;
  int SavesUnderWay() const;

  // Fails health checks, takes no new save, and waits until those under way have ended or `give_up`
  // returns true.
  void Drain(const std::function<bool()>& give_up);

 private:
  struct Parts;
  explicit Server(std::unique_ptr<Parts> parts);

  const std::unique_ptr<Parts> parts_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_SERVER_H_
