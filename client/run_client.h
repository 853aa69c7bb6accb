#ifndef TIEPOINT_CLIENT_RUN_CLIENT_H_
#define TIEPOINT_CLIENT_RUN_CLIENT_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/info.h"
#include "tiepoint/client/options.h"

namespace tiepoint {

class RunBackend;

// The checkpoints of one run, for one process. It joins no job and starts no server.
// Copies are cheap, and threads may share one. "latest" works wherever a name is taken.
class RunClient {
 public:
  // `target` is a folder, s3://BUCKET/PREFIX or grpc[s]://HOST:PORT/RUN. The run need not exist
  // yet.
  static absl::StatusOr<RunClient> Connect(std::string_view target,
                                           const ConnectOptions& options = {});

  explicit RunClient(std::shared_ptr<RunBackend> backend) : backend_(std::move(backend)) {}

  // The run's own commits, oldest first. Before them come those whose manifests cannot be read, and
  // then copies from other runs.
  absl::StatusOr<std::vector<Info>> List() const;

  // The newest commit that is neither diverged nor abandoned, or nothing in a new run. Copies count
  // only in a run that has no such commit of its own. Fails if any manifest is unreadable, because
  // that one might be the last.
  absl::StatusOr<std::optional<Info>> Latest() const;
  // The same among those with an optimizer's state or plain values, which a job resumes from.
  absl::StatusOr<std::optional<Info>> LatestWithState() const;

  // kNotFound if there is no such checkpoint.
  absl::StatusOr<Checkpoint> Open(const CheckpointRef& checkpoint) const;

  // Reads every byte, on the host that holds the store. kDataLoss names the damaged files and
  // tensors. `progress` is told the bytes done and the total, on the calling thread.
  absl::Status Verify(const CheckpointRef& checkpoint, const WaitOptions& wait = {},
                      const std::function<void(int64_t, int64_t)>& progress = nullptr) const;

  // Removes its whole folder, with whatever else is in it. kFailedPrecondition if it is pinned.
  absl::Status Delete(const CheckpointRef& checkpoint) const;
  // Removes it as retention would, for a caller with a rule of its own. So it does nothing to one
  // that is absent, pinned, copied or open, and leaves the files that others have put into it.
  absl::Status Prune(std::string_view name) const;

  // Removes its optimizer state and plain values, atomically, and returns it as it is then. Its
  // models stay. kFailedPrecondition if it is pinned or a job would resume from it, and kAborted
  // while somebody has it open.
  absl::StatusOr<Info> Strip(const CheckpointRef& checkpoint, const WaitOptions& wait = {}) const;

  // Applies `keep_last` now, as a save would. The checkpoints in `keep` stay, and count towards it.
  // With a `prefix`, it concerns only those that were saved as that and a number.
  absl::Status PruneToLast(int keep_last, const std::vector<std::string>& keep = {},
                           std::string_view prefix = {}) const;
  // Makes it the latest, abandons the commits after it, and voids every earlier snapshot. It
  // deletes nothing. kFailedPrecondition while a trainer holds the run.
  absl::StatusOr<Info> RollBack(const CheckpointRef& checkpoint) const;
  // A pinned checkpoint is not pruned, deleted or overwritten.
  absl::Status Pin(const CheckpointRef& checkpoint) const;
  absl::Status Unpin(const CheckpointRef& checkpoint) const;

 private:
  std::shared_ptr<RunBackend> backend_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_RUN_CLIENT_H_
