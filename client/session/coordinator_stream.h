#ifndef TIEPOINT_CLIENT_SESSION_COORDINATOR_STREAM_H_
#define TIEPOINT_CLIENT_SESSION_COORDINATOR_STREAM_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/warnings.h"
#include "rpc/client_stream.h"
#include "rpc/connection.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// What any thread may know and say of a job as a trainer, even while a call is under way.
struct TrainerState {
  void NoteStep() { last_step = std::chrono::steady_clock::now(); }
  bool AwaitsRescue() const { return earlier_rescue == v1::EARLIER_RESCUE_PENDING; }

  std::atomic<int64_t> term = 0;  // as in v1::Holding
  std::atomic<v1::EarlierRescue> earlier_rescue = v1::EARLIER_RESCUE_UNSPECIFIED;
  std::atomic<std::chrono::steady_clock::time_point> last_step = std::chrono::steady_clock::now();
};

// A rank's stream to its coordinator, which it opens again whenever it breaks. No call blocks. Use
// it from one thread at a time.
class CoordinatorStream {
 public:
  enum class Peer {
    kDaemon,            // if it goes, its successor is waited for
    kRankZero,          // it does not come back
    kStartingRankZero,  // as kRankZero, but it may not be listening yet
  };

  CoordinatorStream(Connection connection, v1::Join join, Peer peer, WarningSink warn,
                    EventSink log, TrainerState& trainer);

  // The rank's own count of its calls.
  uint64_t call() const { return call_; }
  void BeginCall() { ++call_; }
  void EndCall();
  // Remembers the success of the present call, for ranks that may not have heard of it.
  void NoteSuccess(v1::Verdict verdict);

  // Sends under the present call's number. The request is lost if the stream breaks.
  void Send(v1::AttendRequest request);
  // Tells the ranks that are waiting for this one that it is getting on. Cheap to call often.
  void SendProgress();
  // Sets how often SendProgress sends, from now on.
  void PaceProgressFor(absl::Duration timeout);
  // The next response to the present call. Calling it is also what keeps the stream up.
  std::optional<v1::AttendResponse> Receive();
  // Waits until there may be another response.
  void Wait(absl::Duration limit) { wake_.Wait(limit); }
  WakeSignal& wake() { return wake_; }

  bool connected() const { return lost_.ok(); }
  // Counts the streams on which the rank has joined. What was sent on one is to be sent on the
  // next.
  uint64_t epoch() const { return epoch_; }
  const v1::Joined& joined() const { return joined_; }
  // Why it is not connected.
  const absl::Status& lost() const { return lost_; }
  // It will not connect again.
  bool ended() const { return ended_; }
  // Connections have been failing for this long.
  bool RefusedFor(absl::Duration duration) const;
  // It has ended, or its coordinator is gone and is not of a kind that comes back.
  bool IsHopeless() const;

  Peer peer() const { return peer_; }
  const Connection& connection() const { return connection_; }
  const v1::Join& join() const { return join_; }

 private:
  using Clock = std::chrono::steady_clock;

  void Open(bool wait_for_server);
  void TakeJoined(const v1::Joined& joined);
  void SendPulse();

  const Connection connection_;
  v1::Join join_;
  const Peer peer_;
  const WarningSink warn_;
  const EventSink log_;
  TrainerState& trainer_;
  WakeSignal wake_;
  std::unique_ptr<ClientStream<v1::AttendRequest, v1::AttendResponse>> stream_;
  v1::Joined joined_;
  uint64_t epoch_ = 0;
  absl::Status lost_;
  bool ended_ = false;
  Clock::time_point lost_at_;
  Clock::time_point opened_at_;
  Clock::time_point progress_sent_at_;
  absl::Duration progress_interval_;
  Clock::time_point pulse_sent_at_;
  uint64_t call_ = 0;
  v1::Resume resume_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_SESSION_COORDINATOR_STREAM_H_
