#ifndef TIEPOINT_SNAPSHOT_SNAPSHOTS_H_
#define TIEPOINT_SNAPSHOT_SNAPSHOTS_H_

#include <functional>
#include <future>
#include <memory>
#include <thread>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/warnings.h"
#include "snapshot/custody.h"
#include "snapshot/packer.h"

namespace tiepoint {

// Takes a rank's snapshots, for asynchronous saves and for rescues alike. Overlapped tensors are
// copied on a thread of its own, and one snapshot is finished before the next begins. Use it from
// one thread.
class Snapshots {
 public:
  // The outcome of a snapshot's last copies.
  using Copied = std::shared_future<absl::Status>;

  Snapshots(std::unique_ptr<Custody> custody, WarningSink warn)
      : custody_(std::move(custody)), warn_(std::move(warn)) {}

  Custody& custody() { return *custody_; }

  // Points `save` at a copy of `state`. If it fails, the snapshot has been skipped.
  absl::StatusOr<Copied> Take(const State& state, PreparedSave& save, Custody::Use use,
                              const SaveOptions& options);
  // Takes the place of a snapshot that this rank cannot take.
  void Skip();
  // Waits until the last snapshot has all its bytes. It does not report how that has gone.
  absl::Status AwaitCopies(const WaitOptions& wait) const;

 private:
  absl::Status Complete(const std::function<absl::Status()>& on_copied);

  const std::unique_ptr<Custody> custody_;
  const WarningSink warn_;
  Packer packer_;
  Copied copied_;
  // Last, so that it ends first.
  std::jthread copier_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SNAPSHOT_SNAPSHOTS_H_
