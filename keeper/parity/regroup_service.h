#ifndef TIEPOINT_KEEPER_PARITY_REGROUP_SERVICE_H_
#define TIEPOINT_KEEPER_PARITY_REGROUP_SERVICE_H_

#include <functional>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "keeper/parity/parity_service.h"
#include "keeper/peers/peer_server.h"
#include "keeper/peers/peers.h"
#include "tiepoint/v1/parity.grpc.pb.h"

namespace tiepoint {

// What the first two keepers of a job can do to its rescue, through a coordinator of their own.
class Authority {
 public:
  virtual ~Authority() = default;
  // Fences the rounds before this one, and returns the invitation to it. Nothing if one of them has
  // committed. kAborted if another keeper has been quicker. It ends the job's `term` as trainer.
  virtual absl::StatusOr<std::optional<std::string>> TakeOver(int round, int64_t term) = 0;
  // After TakeOver: leaves the failure for the next job.
  virtual void GiveUp(int round, const absl::Status& failure) = 0;
};

// Brings a job's rescue to an end, on one host. A rescue goes in *rounds*. The first has all hosts.
// Once a snapshot is protected, a host may be lost in any round:
//
// 1. From the job's end on, the *leader* pings all hosts. That is the first host, or if it does not
//    answer, the second. They are of one group, so without both nothing could be rebuilt.
// 2. If one more is silent, and the others can rebuild a snapshot, the leader takes the rescue over
//    in the run. Two leaders cannot both do that, and the earlier round can no longer commit.
// 3. The others begin a new round, in which they stand in for the lost ranks too.
//
// A host that was only slow costs the snapshot that had no parity yet. Threads may share this.
class RegroupService final : public v1::RegroupService::Service {
 public:
  static constexpr int kLeaders = 2;

  // The references must outlive the service. `begin` starts this host's part in a further round.
  RegroupService(const PeerServer& server, Peers& peers, const Holdings& holdings,
                 const ParityService& parity, std::function<void(const v1::Round&)> begin)
      : server_(server),
        peers_(peers),
        holdings_(holdings),
        parity_(parity),
        begin_(std::move(begin)) {}

  // A failure if this host cannot reach the others that it would need.
  absl::Status CheckReach();
  // From now on a host may be lost. Call it once. `authority` may be null, and must outlive Stop.
  void StartWatching(Authority* authority);
  bool is_watching() const;

  void NoteJobEnded();
  bool has_job_ended() const;

  // Whether the stand-ins of this round are to give up.
  bool IsOver(int round) const;
  // A stand-in has ended its round. `is_final` if all hosts have closed the rescue with this
  // outcome.
  void NoteOutcome(int round, const absl::Status& outcome, bool is_final);
  // The outcome of the last round. Some stand-in here must have noted one, or be going to.
  absl::Status AwaitOutcome();
  // Ends all rounds, and begins no further one. Stop the peers first.
  void Stop();

  grpc::Status Ping(grpc::ServerContext* context, const v1::PingRequest* request,
                    v1::PingResponse* response) override;
  grpc::Status BeginRound(grpc::ServerContext* context, const v1::Round* request,
                          v1::Done* response) override;
  grpc::Status Dismiss(grpc::ServerContext* context, const v1::Status* request,
                       v1::Done* response) override;

 private:
  using Pongs = std::vector<absl::StatusOr<v1::PingResponse>>;

  Pongs PingEach(std::span<const int> hosts, bool job_has_ended);
  void Watch(Authority* authority);
  // One look at the hosts that are not known to be `silent`. False once no more can be done.
  bool Lead(Authority& authority, std::span<const int> silent);
  bool Finish(std::span<const int> hosts, const absl::Status& outcome);

  const PeerServer& server_;
  Peers& peers_;
  const Holdings& holdings_;
  const ParityService& parity_;
  const std::function<void(const v1::Round&)> begin_;

  mutable absl::Mutex mutex_;
  bool is_watching_ ABSL_GUARDED_BY(mutex_) = false;
  bool has_job_ended_ ABSL_GUARDED_BY(mutex_) = false;
  v1::Round round_ ABSL_GUARDED_BY(mutex_);
  // The outcome of round_ on this host, and that of the whole rescue.
  std::optional<absl::Status> outcome_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> final_ ABSL_GUARDED_BY(mutex_);
  std::thread watcher_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_PARITY_REGROUP_SERVICE_H_
