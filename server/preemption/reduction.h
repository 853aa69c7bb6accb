#ifndef TIEPOINT_SERVER_PREEMPTION_REDUCTION_H_
#define TIEPOINT_SERVER_PREEMPTION_REDUCTION_H_

#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/status.h"
#include "rpc/outbox.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// The coordinator's side of one topic of a job's Reduce streams. Every message may be repeated, so
// a rank that connects again, even to another coordinator, just says it all again. Not thread-safe.
class Reduction {
 public:
  using RankOutbox = Outbox<v1::ReduceResponse>;

  explicit Reduction(int world_size) : world_size_(world_size) {}

  // Tells the rank what it may have missed. `heard` is the last result that it has.
  void Attach(int rank, const std::shared_ptr<RankOutbox>& outbox, const v1::Reduced& heard);
  void Detach(int rank, const RankOutbox* outbox);
  void Add(int rank, const v1::Contribution& contribution);
  // Ends the open round, if there is one.
  void GiveUp(const absl::Status& cause);
  void CloseAll(const absl::Status& cause);

 private:
  void Decide(v1::Reduced reduced);
  void Tell(RankOutbox& outbox) const;

  int world_size_;
  std::map<int, std::shared_ptr<RankOutbox>> ranks_;
  v1::Reduced last_;
  // By rank, the contributions to the round after the last one that has ended.
  std::map<int, v1::Contribution> contributions_;
  bool is_urgent_ = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_PREEMPTION_REDUCTION_H_
