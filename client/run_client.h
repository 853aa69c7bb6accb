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

  // The last one that the run committed, or the newest in a run that holds only copies, or nothing
  // in a new run. Fails if any manifest is unreadable, because that one might be the last.
  absl::StatusOr<std::optional<Info>> Latest() const;

  // kNotFound if there is no such checkpoint.
  absl::StatusOr<Checkpoint> Open(std::string_view name) const;

  // Reads every byte, on the host that holds the store. kDataLoss names the damaged files and
  // tensors. `progress` is told the bytes done and the total, on the calling thread.
  absl::Status Verify(std::string_view name, const WaitOptions& wait = {},
                      const std::function<void(int64_t, int64_t)>& progress = nullptr) const;

  // Removes its whole folder, with whatever else is in it. kFailedPrecondition if it is pinned.
  absl::Status Delete(std::string_view name) const;
  // Removes it as retention would, for a caller with a rule of its own. So it does nothing to one
  // that is absent, pinned, copied or open, and leaves the files that others have put into it.
  absl::Status Prune(std::string_view name) const;

  // A pinned checkpoint is not pruned, deleted or overwritten.
  absl::Status Pin(std::string_view name) const;
  absl::Status Unpin(std::string_view name) const;

 private:
  std::shared_ptr<RunBackend> backend_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_RUN_CLIENT_H_
