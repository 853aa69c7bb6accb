#ifndef TIEPOINT_SERVER_PREEMPTION_JOB_RESCUE_H_
#define TIEPOINT_SERVER_PREEMPTION_JOB_RESCUE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/rescue_record.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// What rescues mean for one job's coordinator. Any job first waits for those of earlier ones. A job
// with keepers shows in the run that it is alive, and one of stand-ins carries a rescue out. Use it
// from one thread.
class JobRescue {
 public:
  JobRescue(Catalogue run, const v1::Join& first, bool may_save);

  bool stands_in() const { return !stands_in_for_.empty(); }

  // `job` is as in Joined.
  void NoteAllConnected(const std::string& job, bool all_connected);
  // Before each call. It costs nothing once no other job's record is left.
  void SettleEarlier(absl::Duration timeout, absl::FunctionRef<bool()> is_wanted);

  // Returns Verdict.chosen. There is a request from each rank.
  absl::StatusOr<uint64_t> Decide(const std::vector<const v1::Rescue*>& requests);

  // The rest is for the stand-ins' save.
  // Gives it a name that is free. Returns the checkpoint instead if that step is committed already.
  absl::StatusOr<std::optional<v1::Checkpoint>> Name(v1::Save& save);
  absl::Status Announce(std::string_view name, std::string_view attempt) const;
  void NoteOutcome(const absl::Status& status) const;

 private:
  RescueRecord Record() const;
  absl::StatusOr<int64_t> LastSequence() const;
  // kAborted if another job has committed what may be newer than the snapshot.
  absl::Status CheckIsNewest() const;
  absl::StatusOr<uint64_t> Choose(const std::vector<const v1::Rescue*>& requests);

  const Catalogue run_;
  const bool may_save_;
  const bool has_keepers_;
  const std::string stands_in_for_;
  std::string job_;
  std::unique_ptr<Lease> lease_;
  // Of the last commit that the dead job knew, and of the snapshot.
  int64_t sequence_ = 0;
  std::optional<int64_t> step_;
  bool has_looked_ = false;
  bool all_settled_ = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_PREEMPTION_JOB_RESCUE_H_
