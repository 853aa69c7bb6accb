#ifndef TIEPOINT_COPY_COPYING_H_
#define TIEPOINT_COPY_COPYING_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/info.h"
#include "tiepoint/client/options.h"

namespace tiepoint {

// Copying checkpoints, and going through a run's commits as they come. A target is what
// RunClient::Connect takes.

struct CopyOptions {
  ConnectOptions connect;
  // Of the copy. By default it is the source's.
  std::string name;
  // Replace a checkpoint of that name, unless it is pinned.
  bool overwrite = false;
  WaitOptions wait;
};

// Copies `source` with all its state into the run `target`, checked and atomically.
absl::StatusOr<Info> CopyCheckpoint(const Checkpoint& source, std::string_view target,
                                    const CopyOptions& options = {});

// Gives commits one by one. Use it from one thread at a time.
class CommitStream {
 public:
  // Each commit on the run's line, from the oldest or the one after `after`. The last one that Next
  // has returned, and `hold` more, are not pruned. With a `hold` of -1, none is held.
  static absl::StatusOr<std::unique_ptr<CommitStream>> Follow(std::string_view run,
                                                              const ConnectOptions& connect = {},
                                                              const std::optional<Info>& after = {},
                                                              int hold = 4);
  // Next copies a commit of `run` that `target` lacks, or strips a copy as its source has been, and
  // returns that copy. Of `options`, only `connect` and the keep_ rules count, for the copies.
  static absl::StatusOr<std::unique_ptr<CommitStream>> MirrorTo(std::string_view run,
                                                                std::string_view target,
                                                                const JobOptions& options = {});

  virtual ~CommitStream() = default;

  // Waits for ever, unless `wait` has a timeout. That then gives kDeadlineExceeded.
  virtual absl::StatusOr<Info> Next(const WaitOptions& wait) = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_COPY_COPYING_H_
