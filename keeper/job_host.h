#ifndef TIEPOINT_KEEPER_JOB_HOST_H_
#define TIEPOINT_KEEPER_JOB_HOST_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "keeper/offer/offer_service.h"
#include "keeper/parity/parity_service.h"
#include "keeper/parity/protector.h"
#include "keeper/parity/regroup_service.h"
#include "keeper/peers/holdings.h"
#include "keeper/peers/peer_server.h"
#include "keeper/peers/peers.h"
#include "keeper/rescue_round.h"

namespace tiepoint {

// What the stand-ins of one job in this keeper have in common. Threads may share it.
class JobHost {
 public:
  // `hello` is that of any of its ranks, and `host` the name by which other keepers reach this one.
  static absl::StatusOr<std::shared_ptr<JobHost>> Start(const v1::KeeperMessage::Hello& hello,
                                                        const std::string& host);
  JobHost(const JobHost&) = delete;
  JobHost& operator=(const JobHost&) = delete;
  ~JobHost();

  const v1::Keeper& keeper() const { return server_.keeper(); }
  Holdings& holdings() { return holdings_; }
  RegroupService& regroup() { return regroup_; }
  RescueSite site() {
    return {hello_.job(), all_reach_, peers_, holdings_, offers_, parity_, regroup_};
  }

  // Each stand-in calls both as the job starts. Meet tells whether this host reaches the others.
  // BeginProtecting takes whether all hosts do, and gives what the rank is to be told.
  absl::Status Meet(const v1::Verdict& opened);
  v1::KeeperMessage::Protection BeginProtecting(bool all_reach);
  // As in v1::KeeperMessage.
  void NoteWhole(uint64_t snapshot);

 private:
  JobHost(v1::KeeperMessage::Hello hello, std::string host);

  void NoteProtected();
  // Starts a stand-in for each of the host's ranks, and for its share of a lost host's.
  void BeginRound(const v1::Round& round);
  absl::Status JoinRound(const v1::Round& round, int rank, std::optional<int> lost_host);

  const v1::KeeperMessage::Hello hello_;
  const std::string host_;
  Holdings holdings_;
  Peers peers_;
  PeerServer server_;
  OfferService offers_;
  ParityService parity_;
  RegroupService regroup_;

  std::once_flag met_;
  absl::Status reach_;
  std::atomic<bool> all_reach_ = false;
  std::once_flag protected_;
  std::unique_ptr<Authority> authority_;

  absl::Mutex mutex_;
  std::unique_ptr<Protector> protector_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::jthread> later_stand_ins_ ABSL_GUARDED_BY(mutex_);
};

// The JobHosts of one keeper. Each lasts as long as a stand-in uses it. Threads may share this.
class JobHosts {
 public:
  // The arguments are those of JobHost::Start, for the job's first rank to come.
  absl::StatusOr<std::shared_ptr<JobHost>> Of(const v1::KeeperMessage::Hello& hello,
                                              const std::string& host);

 private:
  absl::Mutex mutex_;
  std::map<std::string, std::weak_ptr<JobHost>> by_job_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_JOB_HOST_H_
