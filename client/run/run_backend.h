#ifndef TIEPOINT_CLIENT_RUN_RUN_BACKEND_H_
#define TIEPOINT_CLIENT_RUN_RUN_BACKEND_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/warnings.h"
#include "client/load/checkpoint_reader.h"
#include "store/catalogue/listed.h"
#include "store/format/verify.h"
#include "tiepoint/client/options.h"
#include "tiepoint/v1/admin.pb.h"
#include "tiepoint/v1/common.pb.h"
#include "tiepoint/v1/coordinator.pb.h"
#include "tiepoint/v1/reader.pb.h"

namespace tiepoint {

class Connection;

// kInvalidArgument for an unfit name or id.
absl::Status CheckRef(const CheckpointRef& checkpoint);

// One look at a whole run.
struct RunListing {
  Listing checkpoints;  // of which only the summaries are set
  std::vector<v1::Rollback> rollbacks;
};

// Tells of a run's commits where it can, which is not always. Use it from one thread at a time.
class CommitWatch {
 public:
  virtual ~CommitWatch() = default;
  // True if there may be a commit since it was last true, and so also once it has begun to listen,
  // which the first call makes it do. It may return early.
  virtual bool Wait(absl::Duration limit) = 0;
};

// How a RunClient reaches its run: in storage, or through a server. Names have been checked.
// Threads may share it.
class RunBackend : public std::enable_shared_from_this<RunBackend> {
 public:
  // `target` is the run as the `tiepoint` command takes it.
  RunBackend(std::string target, const ConnectOptions& options);
  virtual ~RunBackend() = default;

  // These are as in Catalogue, except that Get fails for a damaged one.
  virtual absl::StatusOr<RunListing> List(bool checks_files) = 0;
  virtual absl::StatusOr<v1::Checkpoint> Get(const CheckpointRef& wanted, bool with_state) = 0;
  // With `holds`, it is not pruned while the result exists.
  absl::StatusOr<std::shared_ptr<const CheckpointReader>> Open(const v1::Checkpoint& summary,
                                                               bool holds, const WaitOptions& wait);
  virtual absl::Status Verify(const CheckpointRef& wanted, const WaitOptions& wait,
                              const ProgressFn& progress) = 0;
  virtual absl::StatusOr<v1::Checkpoint> Strip(const CheckpointRef& wanted, const WaitOptions& wait,
                                               const ProgressFn& progress) = 0;
  virtual absl::StatusOr<v1::RunSummary> Summarise() = 0;
  virtual absl::Status Delete(const CheckpointRef& wanted) = 0;
  virtual absl::Status SetPinned(const CheckpointRef& wanted, bool pinned) = 0;
  virtual absl::Status PruneNamed(std::string_view name) = 0;
  virtual absl::Status Prune(const v1::Retention& retention) = 0;
  virtual absl::StatusOr<v1::Checkpoint> RollBack(const CheckpointRef& target) = 0;
  virtual absl::Status CopyRollback(const v1::Rollback& rollback) = 0;
  // As naming.h decides, if it can be asked within seconds.
  virtual absl::Status CheckSaveName(const v1::Save& save) = 0;
  // As in holds.h. The request's run and protocol are filled in.
  virtual std::unique_ptr<Lease> Hold(v1::HoldRequest request) = 0;
  // Never null. It costs nothing until it is waited on.
  virtual std::unique_ptr<CommitWatch> Watch() = 0;

  const std::string& target() const { return target_; }
  absl::Duration timeout() const { return timeout_; }
  // Never null.
  const EventSink& log() const { return log_; }
  const WarningSink& warn() const { return warn_; }

 private:
  virtual absl::StatusOr<std::shared_ptr<const CheckpointReader>> OpenFiles(
      const v1::Checkpoint& summary, const CheckpointReader::Setting& setting) = 0;

  virtual absl::StatusOr<v1::ListFilesResponse> ListFiles(const CheckpointRef& wanted) = 0;
  absl::Status WithAdvice(const std::string& name, const absl::Status& failure);

  const std::string target_;
  const absl::Duration timeout_;
  const WarningSink warn_;
  const EventSink log_;
};

// For any target that RunClient::Connect takes.
absl::StatusOr<std::shared_ptr<RunBackend>> MakeBackend(std::string_view target,
                                                        const ConnectOptions& options);
absl::StatusOr<std::shared_ptr<RunBackend>> MakeStorageBackend(std::string_view root,
                                                               const ConnectOptions& options);
// `target` is as for RunBackend, and `run` is what the server calls it.
std::shared_ptr<RunBackend> MakeServerBackend(const Connection& connection,
                                              const ConnectOptions& options, std::string target,
                                              std::string run);

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_RUN_RUN_BACKEND_H_
