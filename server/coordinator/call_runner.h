#ifndef TIEPOINT_SERVER_COORDINATOR_CALL_RUNNER_H_
#define TIEPOINT_SERVER_COORDINATOR_CALL_RUNNER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/random_id.h"
#include "server/coordinator/call.h"
#include "server/coordinator/cleaner.h"
#include "server/coordinator/roster.h"
#include "server/coordinator/spread.h"
#include "server/options.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/commit.h"
#include "store/format/contents.h"

namespace tiepoint {

// Carries out a job's calls, once all ranks have arrived at each. A save goes: plan, stream,
// compare the copies, commit, clean up. Use it from one thread.
class CallRunner {
 public:
  // `saves` counts those of all jobs.
  CallRunner(const ServerOptions& options, Roster& roster, std::atomic<int>& saves, Catalogue run)
      : options_(options), roster_(roster), saves_(saves), run_(std::move(run)), cleaner_(run_) {}
  CallRunner(const CallRunner&) = delete;
  CallRunner& operator=(const CallRunner&) = delete;
  ~CallRunner() { roster_.Forget(id_); }

  // Gives the call its verdict, unless it has failed meanwhile.
  void Run(Call& call);

 private:
  struct Streamed {
    std::unique_ptr<Attempt> attempt;
    std::vector<WrittenFile> written;
  };

  absl::Status Decide(Call& call, const std::vector<Arrival>& arrivals, v1::Verdict& verdict);
  absl::StatusOr<v1::Checkpoint> Open(const std::string& name);
  absl::StatusOr<v1::Checkpoint> Save(Call& call, const std::vector<Arrival>& arrivals);
  absl::Status Plan(const std::vector<Arrival>& arrivals, int64_t max_file_size);
  absl::Status CheckSize() const;
  absl::StatusOr<v1::Value> MergeRankValues(const std::vector<Arrival>& arrivals) const;
  // Sets spread_, and returns the writers of its shares.
  absl::StatusOr<Roster::Writers> ChooseWriters(Call& call, const std::vector<Arrival>& arrivals);
  absl::StatusOr<Streamed> Stream(Call& call, const std::vector<Arrival>& arrivals,
                                  const v1::Save& save);
  absl::Status ReadBack(const Roster::Writers& writers, const Streamed& streamed) const;
  absl::Duration CleanerWait(const Call& call) const;
  void Assign(Call& call, const std::string& attempt, const Roster::Writers& writers,
              int world_size) const;

  const ServerOptions& options_;
  Roster& roster_;
  std::atomic<int>& saves_;
  const Catalogue run_;
  Cleaner cleaner_;
  const std::string id_ = RandomId();

  // The last plan and spread, and what they were made from.
  std::shared_ptr<const SavePlan> plan_;
  std::vector<std::shared_ptr<const std::string>> planned_layouts_;
  int64_t planned_file_size_ = 0;
  std::unique_ptr<const Spread> spread_;
  std::vector<std::string> spread_hosts_;
  // The file system has lost bytes of several writers.
  bool one_writer_only_ = false;

  std::unique_ptr<Lease> loading_;  // on the checkpoint that the job opened last
  SaveRecord record_;               // of the save under way
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_CALL_RUNNER_H_
