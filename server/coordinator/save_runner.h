#ifndef TIEPOINT_SERVER_COORDINATOR_SAVE_RUNNER_H_
#define TIEPOINT_SERVER_COORDINATOR_SAVE_RUNNER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/random_id.h"
#include "server/coordinator/cleaner.h"
#include "server/coordinator/collective.h"
#include "server/coordinator/write_plan.h"
#include "server/coordinator/writer_registry.h"
#include "server/options.h"
#include "server/saves/save_policy.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/commit.h"

namespace tiepoint {

bool IsOutOfRoom(const absl::Status& status);

// Carries out a job's saves: plan, stream, commit, clean up. Whatever differs between saves is
// their policy's. Use it from one thread.
class SaveRunner {
 public:
  // `saves` counts the saves under way of all jobs.
  SaveRunner(const ServerOptions& options, WriterRegistry& registry, std::atomic<int>& saves,
             Catalogue run)
      : options_(options),
        registry_(registry),
        saves_(saves),
        run_(std::move(run)),
        cleaner_(run_) {}
  SaveRunner(const SaveRunner&) = delete;
  SaveRunner& operator=(const SaveRunner&) = delete;
  ~SaveRunner() { registry_.Forget(id_); }

  // Plans the save, and returns the ranks' plain values merged. It fails for declarations that
  // could never be saved.
  absl::StatusOr<v1::Value> Plan(Collective& call, const std::vector<Arrival>& arrivals,
                                 const SavePolicy& policy);
  // Sets the checkpoint and the timings of `verdict`, and adds to `record`.
  absl::Status Run(Collective& call, const std::vector<Arrival>& arrivals,
                   const std::shared_ptr<SavePolicy>& policy, SaveRecord& record,
                   v1::Verdict& verdict);

 private:
  struct Streamed {
    std::unique_ptr<Attempt> attempt;
    std::vector<WrittenFile> written;
    std::vector<std::vector<uint64_t>> digests;  // by rank
  };

  absl::Status CheckSize(const FilePlan& files) const;
  absl::StatusOr<v1::Value> MergeRankValues(const std::vector<Arrival>& arrivals) const;
  // Learns before the save which replicas have drifted, where that is likely or cheap to learn.
  absl::Status Survey(Collective& call, const SavePolicy& policy);
  // Sets plan_ to one that keeps each variant of these splits, and of no others.
  absl::Status PlanFor(std::vector<Split> splits, const SavePolicy& policy);
  // Streams until the ranks' digests bear the plan out.
  absl::StatusOr<Streamed> Write(Collective& call, const std::vector<Arrival>& arrivals,
                                 const SavePolicy& policy, const CommitRequest& request,
                                 SaveRecord& record);
  absl::StatusOr<WriterRegistry::Writers> AwaitWriters(Collective& call) const;
  // Sets write_plan_, and returns those of `writers` that have its shares.
  absl::StatusOr<WriterRegistry::Writers> ChooseWriters(const WriterRegistry::Writers& writers,
                                                        const Attempt& attempt,
                                                        const std::vector<Arrival>& arrivals,
                                                        SaveRecord& record);
  absl::StatusOr<Streamed> Stream(Collective& call, const std::vector<Arrival>& arrivals,
                                  const CommitRequest& request, SaveRecord& record);
  absl::Status ReadBack(const WriterRegistry::Writers& writers, const Streamed& streamed) const;
  absl::Duration CleanerWait(const Collective& call) const;
  void Assign(Collective& call, const std::string& attempt, const WriterRegistry::Writers& writers,
              int world_size) const;

  const ServerOptions& options_;
  WriterRegistry& registry_;
  std::atomic<int>& saves_;
  const Catalogue run_;
  Cleaner cleaner_;
  const std::string id_ = RandomId();

  // The last plans, and what they were made from.
  std::shared_ptr<const SavePlan> plan_without_drift_;
  std::shared_ptr<const SavePlan> plan_;
  std::vector<Split> splits_;
  std::vector<std::shared_ptr<const std::string>> planned_boxes_;
  int64_t planned_file_size_ = 0;
  std::unique_ptr<const WritePlan> write_plan_;
  std::vector<std::string> write_plan_hosts_;
  // The tensors whose replicas differed last time. Nothing before the job's first save.
  std::optional<TensorNames> drifted_;
  // The file system has lost bytes of several writers.
  bool one_writer_only_ = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_SAVE_RUNNER_H_
