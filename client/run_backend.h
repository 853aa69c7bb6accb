#ifndef TIEPOINT_CLIENT_RUN_BACKEND_H_
#define TIEPOINT_CLIENT_RUN_BACKEND_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/checkpoint_reader.h"
#include "client/options.h"
#include "store/verify.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

class Connection;

// How a RunClient reaches its run: in storage, or through a server. Names have been checked.
// Threads may share it.
class RunBackend {
 public:
  virtual ~RunBackend() = default;

  virtual absl::StatusOr<std::vector<v1::Checkpoint>> List() = 0;
  // Fails for a damaged one.
  virtual absl::StatusOr<v1::Checkpoint> Get(std::string_view name) = 0;
  virtual absl::StatusOr<std::shared_ptr<const CheckpointReader>> Open(
      const v1::Checkpoint& summary, std::shared_ptr<Holds> holds) = 0;
  // As a HoldFn.
  virtual std::unique_ptr<Lease> Hold(const std::string& id) = 0;
  virtual absl::Status Verify(std::string_view name, const WaitOptions& wait,
                              const ProgressFn& progress) = 0;
  virtual absl::Status Delete(std::string_view name) = 0;
  virtual absl::Status SetPinned(std::string_view name, bool pinned) = 0;
};

absl::StatusOr<std::shared_ptr<RunBackend>> MakeStorageBackend(std::string_view root);
std::shared_ptr<RunBackend> MakeServerBackend(const Connection& connection,
                                              const ConnectOptions& options, std::string run);

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_RUN_BACKEND_H_
