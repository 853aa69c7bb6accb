#ifndef TIEPOINT_STORE_ADMIN_RUN_ADMIN_H_
#define TIEPOINT_STORE_ADMIN_RUN_ADMIN_H_

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue/catalogue.h"
#include "store/format/verify.h"
#include "tiepoint/v1/admin.pb.h"

namespace tiepoint {

// What an administrator does to one run, where that takes more than one call of the catalogue. The
// admin RPC comes here, and so do the command, the page and Python when they see the storage. Each
// method finishes its work, so the space that it frees is free when it returns.
class RunAdmin {
 public:
  explicit RunAdmin(Catalogue run) : run_(std::move(run)) {}

  // It leaves the name to the caller, and knows the saves only of jobs without a daemon.
  absl::StatusOr<v1::RunSummary> Summarise() const;

  absl::StatusOr<StoredCheckpoint> Open(const Listed& checkpoint) const;
  absl::Status Verify(const v1::Reference& wanted, const ProgressFn& progress) const;

  // As in strip.h and pruning.h.
  absl::StatusOr<v1::Checkpoint> Strip(const v1::Reference& wanted,
                                       const ProgressFn& progress) const;
  absl::Status Prune(const v1::Retention& retention) const;
  absl::Status PruneNamed(std::string_view name) const;

 private:
  absl::Status ThenEmptyTrash(absl::Status status) const;

  const Catalogue run_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_ADMIN_RUN_ADMIN_H_
