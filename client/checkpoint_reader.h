#ifndef TIEPOINT_CLIENT_CHECKPOINT_READER_H_
#define TIEPOINT_CLIENT_CHECKPOINT_READER_H_

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/info.h"
#include "client/match.h"
#include "store/stored_checkpoint.h"
#include "store/verify.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

Info ToInfo(const v1::Checkpoint& summary);

// Keeps a checkpoint from being pruned while the result exists. Null if that cannot be done.
using HoldFn = std::function<std::unique_ptr<Lease>()>;

// The hold of a reader that has no coordinator to keep one for it. Threads may share it.
class Holds {
 public:
  // Takes the first.
  explicit Holds(HoldFn hold) : hold_(std::move(hold)), first_(hold_()) {}

  // The first, or once that has been given up, a new one.
  std::shared_ptr<Lease> Get(bool give_up_first);

 private:
  const HoldFn hold_;
  absl::Mutex mutex_;
  std::shared_ptr<Lease> first_ ABSL_GUARDED_BY(mutex_);
};

// What stands behind a Checkpoint. Threads may share it.
class CheckpointReader {
 public:
  struct Pace {
    Caching caching;
    int workers;
    int64_t read_size;
  };

  // kNotFound if `opener` does not lead to the very checkpoint of `summary`. `nearby` says that
  // it leads to a file system of this host.
  static absl::StatusOr<std::shared_ptr<const CheckpointReader>> Open(const v1::Checkpoint& summary,
                                                                      FileOpener opener,
                                                                      bool nearby,
                                                                      std::shared_ptr<Holds> holds);
  CheckpointReader(Info info, StoredCheckpoint stored, bool nearby, std::shared_ptr<Holds> holds);

  // Reads what `match` wants into its memory, and zeroes the padding. `in_company` says that other
  // ranks are loading too, and perhaps the same blocks.
  absl::Status Fill(const Match& match, bool in_company, const ProgressFn& progress) const;

  // For the length of one read. May be null.
  std::shared_ptr<Lease> Hold(bool ends_load) const {
    return holds_ == nullptr ? nullptr : holds_->Get(ends_load);
  }

  const Info& info() const { return info_; }
  const StoredCheckpoint& stored() const { return stored_; }
  const std::vector<FileInfo>& files() const { return files_; }
  // Matches stored().table().
  const std::vector<TensorInfo>& tensors() const { return tensors_; }

 private:
  absl::Status Read(std::span<const Want> wants, Pace pace, std::atomic<int64_t>& done,
                    const std::function<absl::Status()>& poll) const;

  Info info_;
  StoredCheckpoint stored_;
  bool nearby_;
  std::shared_ptr<Holds> holds_;
  std::vector<FileInfo> files_;
  std::vector<TensorInfo> tensors_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_CHECKPOINT_READER_H_
