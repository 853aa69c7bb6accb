#ifndef TIEPOINT_SERVER_PREEMPTION_EARLIER_RESCUES_H_
#define TIEPOINT_SERVER_PREEMPTION_EARLIER_RESCUES_H_

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/rescue_record.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// A job's dealings with the rescues of the jobs before it. It waits for them, or takes the snapshot
// that one of them offers. While any is pending, a thread of its own watches for the end. Use it
// from one thread.
class EarlierRescues {
 public:
  // It is called for each change, on any thread.
  using Tell = std::function<void(v1::EarlierRescue)>;

  struct Wait {
    // A rescue that takes longer is fenced.
    absl::Duration timeout = absl::InfiniteDuration();
    std::function<bool()> is_wanted = [] { return false; };
    // What the job is looking for, if an offer will do.
    const v1::Resolve* wanted = nullptr;
  };

  explicit EarlierRescues(Catalogue run) : run_(std::move(run)) {}

  void TellBy(Tell tell) { tell_ = std::move(tell); }

  // Finds out whether any is pending, and changes nothing. `own` is the id of the job's own record.
  void Look(const std::string& own);
  // Waits until none is pending, or until the only one that is has made an offer that will do. It
  // costs nothing once no other job's record is left.
  std::optional<v1::Offer> Settle(const std::string& own, const Wait& wait);

 private:
  struct Left {
    bool has_living_job = false;
    std::vector<RescueRecord> pending;
  };

  // The last renewal of a record's leases, and for how long this job has seen no other.
  struct Sign {
    absl::Time renewal;
    absl::Duration silence;
    std::chrono::steady_clock::time_point looked;
  };

  // As RescueRecord::Look, but it is over once its keepers have fallen silent.
  absl::StatusOr<RescueRecord::Standing> StandingOf(const RescueRecord& record);
  // One pass over the records. With `settles`, it removes those that are over, and with
  // `overdue_after` too, it fences the pending ones.
  absl::StatusOr<Left> Pass(const std::string& own, bool settles,
                            std::optional<absl::Duration> overdue_after);
  std::optional<v1::Offer> OfferOf(const RescueRecord& record, const v1::Resolve& wanted) const;
  // Tells the job, and if any is pending, watches it.
  void Conclude(const std::string& own, bool is_pending, absl::Duration timeout);
  void Watch(const std::stop_token& stop, const std::string& own, absl::Duration timeout);
  void Report(bool is_pending);

  const Catalogue run_;
  Tell tell_ = [](v1::EarlierRescue) {};
  bool has_looked_ = false;
  bool all_settled_ = false;
  // These three fields belong to watcher_ while it runs.
  std::map<std::string, Sign> signs_;  // by the record's id
  v1::EarlierRescue told_ = v1::EARLIER_RESCUE_UNSPECIFIED;
  std::optional<v1::Reference> offered_;
  // Last, so that it ends first.
  std::jthread watcher_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_PREEMPTION_EARLIER_RESCUES_H_
