#ifndef TIEPOINT_STORE_S3_OBJECT_COMMIT_H_
#define TIEPOINT_STORE_S3_OBJECT_COMMIT_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue/commit_protocol.h"

namespace tiepoint {

// Commits by completing the manifest's upload. The steps are at the top of object_commit.cc.
class ObjectCommit final : public CommitProtocol {
 public:
  static const ObjectCommit& Get();

  // In condition_probe.cc. Once a bucket has passed, this makes no request.
  absl::Status CheckFit(const Catalogue& run) const override;
  absl::StatusOr<std::unique_ptr<Attempt>> Begin(const Catalogue& run, CommitRequest request,
                                                 const FilePlan& plan) const override;
  absl::Status Fence(const Catalogue& run, std::string_view name,
                     std::string_view attempt) const override;
  absl::Status ClearDead(const Catalogue& run) const override;
  absl::Status Unlist(const Catalogue& run, const Listed& checkpoint,
                      Removal removal) const override;
  absl::Status SetPinned(const Catalogue& run, const Listed& checkpoint,
                         bool pinned) const override;
  absl::Status Revise(const Catalogue& run, const Listed& checkpoint,
                      absl::FunctionRef<absl::Status(Revision&)> change) const override;
  absl::Status EmptyTrash(const Catalogue&) const override { return absl::OkStatus(); }
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_S3_OBJECT_COMMIT_H_
