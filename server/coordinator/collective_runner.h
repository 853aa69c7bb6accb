#ifndef TIEPOINT_SERVER_COORDINATOR_COLLECTIVE_RUNNER_H_
#define TIEPOINT_SERVER_COORDINATOR_COLLECTIVE_RUNNER_H_

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/coordinator/collective.h"
#include "server/coordinator/save_runner.h"
#include "server/options.h"
#include "server/preemption/earlier_rescues.h"
#include "server/preemption/job_line.h"
#include "server/preemption/rescue_watch.h"

namespace tiepoint {

// Carries out a job's calls, once all ranks have arrived at each. Use it from one thread.
class CollectiveRunner {
 public:
  // `saves` counts the saves under way of all jobs.
  CollectiveRunner(const ServerOptions& options, WriterRegistry& registry, std::atomic<int>& saves,
                   Catalogue run, const v1::Join& first = {}, bool may_save = true)
      : options_(options),
        run_(std::move(run)),
        stands_in_(may_save && !first.stands_in_for().empty()),
        settles_(may_save && first.stands_in_for().empty()),
        has_keepers_(first.rescued()),
        line_(run_, first, may_save),
        rescues_(run_, first, may_save),
        earlier_(run_),
        saves_(options, registry, saves, run_) {}

  // Gives the call its verdict, unless it has failed meanwhile.
  void Run(Collective& call);
  // `job` is as in Joined.
  void NoteAllConnected(const std::string& job, bool all_connected);
  const std::shared_ptr<TrainerPulse>& pulse() const { return line_.pulse(); }
  void TellEarlierRescuesBy(EarlierRescues::Tell tell) { earlier_.TellBy(std::move(tell)); }

 private:
  // Waits for the run's trainer and for earlier rescues, where the call depends on them. A
  // resolve may get an offer instead.
  absl::StatusOr<std::optional<v1::Offer>> AwaitTurn(Collective& call, const v1::Arrive& request);
  absl::Status Decide(Collective& call, const std::vector<Arrival>& arrivals, SaveRecord& record,
                      v1::Verdict& verdict);
  absl::StatusOr<std::shared_ptr<SavePolicy>> PolicyFor(const std::vector<Arrival>& arrivals);
  absl::Status TakeRescueStage(const std::vector<Arrival>& arrivals, v1::Verdict& verdict) const;
  absl::Status Resolve(const v1::Resolve& request, v1::Verdict& verdict);

  const ServerOptions& options_;
  const Catalogue run_;
  const bool stands_in_;
  // Whether the job waits for earlier rescues. Stand-ins do not, or those of two jobs that die
  // together would wait for each other.
  const bool settles_;
  const bool has_keepers_;
  JobLine line_;
  RescueWatch rescues_;
  EarlierRescues earlier_;
  // Declared after line_, so that pruning ends before the line is given up.
  SaveRunner saves_;
  std::unique_ptr<Lease> loading_;  // on the checkpoint that the job opened last
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_COLLECTIVE_RUNNER_H_
