#ifndef TIEPOINT_CLIENT_SESSION_SESSION_H_
#define TIEPOINT_CLIENT_SESSION_SESSION_H_

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "client/session/collective_call.h"
#include "client/session/coordinator_stream.h"
#include "client/session/reduce_stream.h"
#include "rpc/connection.h"
#include "shard/plan/declaration.h"
#include "tiepoint/client/options.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// One rank's side of each collective call. Between calls, a thread keeps its stream up, so that it
// is not taken for dead. Use it from one thread at a time.
class Session {
 public:
  using Peer = CoordinatorStream::Peer;

  static absl::StatusOr<std::unique_ptr<Session>> Join(const Connection& connection, v1::Join join,
                                                       const ConnectOptions& options, Peer peer);
  ~Session() { StopReadingWhileIdle(); }

  // As in v1::Joined.
  bool start_writer() const { return start_writer_; }

  int rank() const { return rank_; }
  Transport transport() const { return transport_; }
  // Any thread may use it at any time.
  TrainerState& trainer() { return *trainer_; }
  std::shared_ptr<const TrainerState> shared_trainer() const { return trainer_; }
  // What a further stream, such as a ReduceStream, needs to reach this rank's job.
  JobPlace Place();
  // As SaveLinks::before_report.
  void BeforeReport(std::function<void(const std::string&, const std::string&)> function);

  // Returns the verdict, or the failure in it.
  absl::StatusOr<v1::Verdict> Call(v1::Arrive arrive, const WaitOptions& wait);
  // The same for a save or a check.
  absl::StatusOr<v1::Verdict> Call(v1::Arrive arrive, const Declaration& declaration,
                                   const WaitOptions& wait);

  // Fails the next call for all ranks, without waiting.
  void Abandon(const absl::Status& cause);

  // Tells the ranks that are waiting for this one that it is getting on.
  void NoteProgress();

  // Repeats a read through the server for as long as it fails for a lost connection, within the
  // timeout.
  absl::Status Persist(const WaitOptions& wait, absl::FunctionRef<absl::Status()> read);

  // Waits until no earlier job's rescue is pending, or until the timeout. It makes no call, so any
  // thread may use it at any time.
  absl::Status AwaitEarlierRescue(const WaitOptions& wait);

  // Ends the stream in good order, so that the others do not take this rank for dead.
  void Leave();

 private:
  Session(const Connection& connection, v1::Join join, const ConnectOptions& options, Peer peer);

  absl::Status AwaitJoined();
  void ReadWhileIdle();
  void StopReadingWhileIdle();
  absl::StatusOr<v1::Verdict> Run(v1::Arrive arrive, const Declaration* declaration,
                                  const WaitOptions& wait);

  const int rank_;
  const Transport transport_;
  const absl::Duration timeout_;
  const WarningSink warn_;
  bool start_writer_ = false;
  const std::shared_ptr<TrainerState> trainer_ = std::make_shared<TrainerState>();

  // A call holds it from its start to its verdict. The idle reader only ever tries it.
  absl::Mutex mutex_;
  CoordinatorStream stream_ ABSL_GUARDED_BY(mutex_);
  SaveLinks links_ ABSL_GUARDED_BY(mutex_);
  absl::Notification stopping_;
  std::thread idle_reader_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_SESSION_SESSION_H_
