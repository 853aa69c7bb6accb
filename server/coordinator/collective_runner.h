#ifndef TIEPOINT_SERVER_COORDINATOR_COLLECTIVE_RUNNER_H_
#define TIEPOINT_SERVER_COORDINATOR_COLLECTIVE_RUNNER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/random_id.h"
#include "server/coordinator/cleaner.h"
#include "server/coordinator/collective.h"
#include "server/coordinator/write_plan.h"
#include "server/coordinator/writer_registry.h"
#include "server/options.h"
#include "server/preemption/job_rescue.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/commit.h"
#include "store/format/contents.h"

namespace tiepoint {

// Carries out a job's calls, once all ranks have arrived at each. A save goes: plan, stream,
// compare the copies, commit, clean up. Use it from one thread.
class CollectiveRunner {
 public:
  // `saves` counts those of all jobs.
  CollectiveRunner(const ServerOptions& options, WriterRegistry& registry, std::atomic<int>& saves,
                   Catalogue run, const v1::Join& first = {}, bool may_save = true)
      : options_(options),
        registry_(registry),
        saves_(saves),
        run_(std::move(run)),
        cleaner_(run_),
        rescue_(run_, first, may_save) {}
  CollectiveRunner(const CollectiveRunner&) = delete;
  CollectiveRunner& operator=(const CollectiveRunner&) = delete;
  ~CollectiveRunner() { registry_.Forget(id_); }

  // Gives the call its verdict, unless it has failed meanwhile.
  void Run(Collective& call);

  JobRescue& rescue() { return rescue_; }

 private:
  struct Streamed {
    std::unique_ptr<Attempt> attempt;
    std::vector<WrittenFile> written;
  };

  absl::Status Decide(Collective& call, const std::vector<Arrival>& arrivals, v1::Verdict& verdict);
  absl::StatusOr<v1::Checkpoint> Open(const std::string& name);
  absl::StatusOr<v1::Checkpoint> Save(Collective& call, const std::vector<Arrival>& arrivals);
  // Waits for the ranks' reports, and compares their copies.
  absl::StatusOr<Contents> ContentsOf(Collective& call, const v1::Save& save,
                                      const std::vector<WrittenFile>& written, v1::Value values);
  void CleanUp(Collective& call, const v1::Save& save, std::unique_ptr<Attempt> attempt);
  void WarnOfNans(const v1::Checkpoint& committed) const;
  absl::Status Plan(const std::vector<Arrival>& arrivals, const v1::Save& save);
  absl::Status CheckSize() const;
  absl::StatusOr<v1::Value> MergeRankValues(const std::vector<Arrival>& arrivals) const;
  // Sets write_plan_, and returns the writers of its shares.
  absl::StatusOr<WriterRegistry::Writers> ChooseWriters(Collective& call,
                                                        const std::vector<Arrival>& arrivals);
  absl::StatusOr<Streamed> Stream(Collective& call, const std::vector<Arrival>& arrivals,
                                  const v1::Save& save);
  absl::Status ReadBack(const WriterRegistry::Writers& writers, const Streamed& streamed) const;
  absl::Duration CleanerWait(const Collective& call) const;
  void Assign(Collective& call, const std::string& attempt, const WriterRegistry::Writers& writers,
              int world_size) const;

  const ServerOptions& options_;
  WriterRegistry& registry_;
  std::atomic<int>& saves_;
  const Catalogue run_;
  Cleaner cleaner_;
  JobRescue rescue_;
  const std::string id_ = RandomId();

  // The last plans, and what they were made from.
  std::shared_ptr<const SavePlan> plan_;
  std::vector<std::shared_ptr<const std::string>> planned_layouts_;
  int64_t planned_file_size_ = 0;
  std::unique_ptr<const WritePlan> write_plan_;
  std::vector<std::string> write_plan_hosts_;
  // The file system has lost bytes of several writers.
  bool one_writer_only_ = false;

  std::unique_ptr<Lease> loading_;  // on the checkpoint that the job opened last
  SaveRecord record_;               // of the save under way
  v1::Timings timings_;             // likewise
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_COLLECTIVE_RUNNER_H_
