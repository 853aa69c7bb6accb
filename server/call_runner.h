#ifndef TIEPOINT_SERVER_CALL_RUNNER_H_
#define TIEPOINT_SERVER_CALL_RUNNER_H_

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/call.h"
#include "server/options.h"
#include "server/window.h"
#include "server/writer.h"
#include "store/catalogue.h"
#include "store/commit.h"
#include "store/contents.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// Carries out a job's calls, once all ranks have arrived at each. A save goes: plan, stream,
// compare the copies, commit, prune. Use it from one thread.
class CallRunner {
 public:
  CallRunner(const ServerOptions& options, Writer& writer, Catalogue run)
      : options_(options), writer_(writer), run_(std::move(run)) {}
  CallRunner(const CallRunner&) = delete;
  CallRunner& operator=(const CallRunner&) = delete;
  ~CallRunner() { writer_.budget().Forget(this); }

  // Gives the call its verdict, unless it has failed meanwhile, and then tidies up.
  void Run(Call& call);

 private:
  absl::Status Decide(Call& call, const std::vector<Arrival>& arrivals, v1::Verdict& verdict);
  absl::StatusOr<v1::Checkpoint> Save(Call& call, const std::vector<Arrival>& arrivals);
  absl::Status Plan(const std::vector<Arrival>& arrivals, int64_t max_file_size);
  absl::StatusOr<v1::Value> MergeRankValues(const std::vector<Arrival>& arrivals) const;
  absl::StatusOr<std::vector<WrittenFile>> Stream(Call& call, const Attempt& attempt,
                                                  int world_size);

  const ServerOptions& options_;
  Writer& writer_;
  const Catalogue run_;
  // The last plan, and what it was made from.
  std::shared_ptr<const SavePlan> plan_;
  std::vector<std::shared_ptr<const std::string>> planned_layouts_;
  int64_t planned_file_size_ = 0;
  absl::Duration planning_;  // of the call under way, for the log
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_CALL_RUNNER_H_
