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
#include "tiepoint/client/options.h"
#include "store/format/verify.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

class Connection;

// How a RunClient reaches its run: in storage, or through a server. Names have been checked.
// Threads may share it.
class RunBackend : public std::enable_shared_from_this<RunBackend> {
 public:
  // `target` is the run as the `tiepoint` command takes it.
  RunBackend(std::string target, const ConnectOptions& options);
  virtual ~RunBackend() = default;

  virtual absl::StatusOr<std::vector<v1::Checkpoint>> List() = 0;
  // Fails for a damaged one.
  virtual absl::StatusOr<v1::Checkpoint> Get(std::string_view name) = 0;
  // With `holds`, it is not pruned while the result exists.
  absl::StatusOr<std::shared_ptr<const CheckpointReader>> Open(const v1::Checkpoint& summary,
                                                               bool holds, const WaitOptions& wait);
  virtual absl::Status Verify(std::string_view name, const WaitOptions& wait,
                              const ProgressFn& progress) = 0;
  virtual absl::Status Delete(std::string_view name) = 0;
  virtual absl::Status SetPinned(std::string_view name, bool pinned) = 0;
  virtual absl::Status Prune(std::string_view name) = 0;

  // As Catalogue::Hold.
  virtual std::unique_ptr<Lease> Hold(const std::string& id, const std::string& name) = 0;

  absl::Duration timeout() const { return timeout_; }
  // Never null.
  const EventSink& log() const { return log_; }
  const WarningSink& warn() const { return warn_; }

 private:
  virtual absl::StatusOr<std::shared_ptr<const CheckpointReader>> OpenFiles(
      const v1::Checkpoint& summary, const CheckpointReader::Setting& setting) = 0;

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
