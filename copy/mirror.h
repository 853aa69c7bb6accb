#ifndef TIEPOINT_COPY_MIRROR_H_
#define TIEPOINT_COPY_MIRROR_H_

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/run/run_backend.h"
#include "client/run/watching.h"
#include "convert/convert.h"

namespace tiepoint {

// Makes one run equal to the line of another. It compares the two, so it goes on wherever an
// earlier mirror has stopped: it records the rollbacks that the target lacks, and copies the
// commits that it lacks or that have been amended since, in order. Then it strips the copies of
// those that have been stripped. It applies `retention` to its
// own copies, and does not copy what that would remove at once. Use it from one thread at a time.
class Mirror {
 public:
  static absl::StatusOr<std::unique_ptr<Mirror>> Between(const std::string& source,
                                                         const std::string& target,
                                                         const ConnectOptions& connect,
                                                         const v1::Retention& retention);

  // Waits for the next commit as Poll does, and returns its copy, or a copy that it has stripped.
  // It warns of one that is damaged or has gone, and takes the one after.
  absl::StatusOr<Info> CopyNext(const WaitOptions& wait, const Progress& progress);

 private:
  Mirror(std::shared_ptr<RunBackend> from, std::shared_ptr<RunBackend> to, std::string target,
         ConnectOptions connect, v1::Retention retention);

  // Sets due_, unless the source is as it was when nothing was due.
  absl::Status Compare();
  absl::StatusOr<RunListing> ListTargetAfterRollbacks(const RunListing& source);
  // Nothing if none is due.
  absl::StatusOr<std::optional<Info>> TryNext(const Progress& progress);
  // Strips the next copy whose source has been stripped. Nothing if none can be now.
  absl::StatusOr<std::optional<Info>> StripNext(const Progress& progress);
  absl::StatusOr<Info> CopyOne(const v1::Checkpoint& commit, const Progress& progress);

  const std::shared_ptr<RunBackend> from_;
  const std::shared_ptr<RunBackend> to_;
  const std::string target_;
  const ConnectOptions connect_;
  const v1::Retention retention_;
  const std::unique_ptr<CommitWatch> watch_;
  MovingHold hold_;

  std::deque<std::shared_ptr<const Listed>> due_;
  // By the id in the source: its copy from before an amendment.
  std::map<std::string, v1::Checkpoint> outdated_;
  // The copies that still have the training state which their sources have lost.
  std::deque<v1::Checkpoint> to_strip_;
  // The ids of those that were copied or skipped, since the last rollback.
  std::set<std::string> done_;
  // How often the copy of the first that is due has been disturbed.
  int disturbances_ = 0;
  // The newest commit that was copied, and what the source had at the last comparison.
  std::optional<v1::Manifest> last_;
  std::string compared_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_COPY_MIRROR_H_
