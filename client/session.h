#ifndef TIEPOINT_CLIENT_SESSION_H_
#define TIEPOINT_CLIENT_SESSION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/connection.h"
#include "client/options.h"
#include "client/sender.h"
#include "rpc/client_stream.h"
#include "shard/declaration.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// One rank's stream to the coordinator, and its side of each collective call. Use it from one
// thread at a time.
class Session {
 public:
  // With `wait_for_server`, a refused connection is tried again until the timeout.
  static absl::StatusOr<std::unique_ptr<Session>> Join(const Connection& connection, v1::Join join,
                                                       bool wait_for_server);

  // Returns the verdict, or the failure in it.
  absl::StatusOr<v1::Verdict> Call(v1::Arrive arrive, const WaitOptions& wait);
  absl::StatusOr<v1::Verdict> Save(v1::Save save, const Declaration& declaration,
                                   const WaitOptions& wait);

  // Fails the next call for all ranks, without waiting.
  void Abandon(const absl::Status& cause);

  // Tells the ranks that are waiting for this one that it is getting on.
  void NoteProgress();

  // Ends the stream in good order, so that the others do not take this rank for dead.
  void Leave();

 private:
  class Exchange;

  Session(const Connection& connection, int rank, bool wait_for_server);
  void Send(v1::AttendRequest request);

  const Connection connection_;
  WriterLink writer_;
  Doorbell doorbell_;
  ClientStream<v1::AttendRequest, v1::AttendResponse> stream_;
  uint64_t call_ = 0;
  std::optional<std::string> uploaded_layout_;
  absl::Time last_progress_note_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_SESSION_H_
