#ifndef TIEPOINT_CLIENT_SESSION_SESSION_H_
#define TIEPOINT_CLIENT_SESSION_SESSION_H_

#include <cstdint>
#include <memory>
#include <string>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/options.h"
#include "client/session/coordinator_stream.h"
#include "client/session/sender.h"
#include "rpc/connection.h"
#include "shard/plan/declaration.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// One rank's side of each collective call. Between calls, a thread keeps its stream up, so that it
// is not taken for dead. Use it from one thread at a time.
class Session {
 public:
  enum class Peer {
    kDaemon,            // if it goes, its successor is waited for
    kRankZero,          // it does not come back
    kStartingRankZero,  // besides, it may not be listening yet
  };

  static absl::StatusOr<std::unique_ptr<Session>> Join(const Connection& connection, v1::Join join,
                                                       const ConnectOptions& options, Peer peer);
  ~Session();

  // As in v1::Joined.
  bool start_writer() const { return start_writer_; }

  int rank() const { return writers_.rank; }
  // Of the coordinator that was reached last.
  bool CoordinatorHas(v1::Capability capability);

  // Returns the verdict, or the failure in it.
  absl::StatusOr<v1::Verdict> Call(v1::Arrive arrive, const WaitOptions& wait);
  absl::StatusOr<v1::Verdict> Save(v1::Save save, const Declaration& declaration,
                                   const WaitOptions& wait);

  // Fails the next call for all ranks, without waiting.
  void Abandon(const absl::Status& cause);

  // Tells the ranks that are waiting for this one that it is getting on.
  void NoteProgress();

  // Repeats a read through the server for as long as it fails for a lost connection, within the
  // timeout.
  absl::Status Persist(const WaitOptions& wait, absl::FunctionRef<absl::Status()> read);

  // Ends the stream in good order, so that the others do not take this rank for dead.
  void Leave();

 private:
  class CollectiveCall;

  // The coordinator enforces the deadline, since it knows who is missing. A rank gives up by itself
  // only this much later, and waits this long for the answer to an Abort or a Leave.
  static constexpr absl::Duration kGrace = absl::Seconds(2);

  Session(const Connection& connection, v1::Join join, const ConnectOptions& options, Peer peer);

  // Takes the attendance from the keeper, and gives it back.
  void SetBusy(bool busy);
  void Keep();
  absl::StatusOr<v1::Verdict> Run(v1::Arrive arrive, const Declaration* declaration,
                                  const WaitOptions& wait);
  void SendProgress();
  bool IsHopeless() const;

  const ConnectOptions options_;
  const Peer peer_;
  const WarningSink warn_;
  WriterLinks writers_;
  bool start_writer_ = false;
  std::string uploaded_layout_;
  uint64_t upload_epoch_ = 0;
  absl::Time last_progress_note_;

  absl::Mutex mutex_;
  // Under the mutex, or by whoever has set busy_.
  CoordinatorStream stream_;
  bool busy_ ABSL_GUARDED_BY(mutex_) = true;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread keeper_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_SESSION_SESSION_H_
