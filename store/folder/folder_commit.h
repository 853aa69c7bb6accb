#ifndef TIEPOINT_STORE_FOLDER_FOLDER_COMMIT_H_
#define TIEPOINT_STORE_FOLDER_FOLDER_COMMIT_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue/commit_protocol.h"

namespace tiepoint {

// Commits by renaming a folder. The steps are at the tops of folder_commit.cc, folder_removal.cc
// and folder_retirement.cc.
class FolderCommit final : public CommitProtocol {
 public:
  static const FolderCommit& Get();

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
  absl::Status EmptyTrash(const Catalogue& run) const override;
};

// What those files share.
namespace folder {

// In folder_removal.cc.
// Finishes an Unlist from its folder in kLeavingFolder.
absl::Status FinishLeaving(const Catalogue& run, std::string_view holder, Removal removal);
// Moves a file or folder, if it exists, into the trash.
absl::Status Discard(const Catalogue& run, std::string_view path);

// In folder_retirement.cc. BeginRetiring takes `path`, which was the checkpoint `name` and has
// durably left the listing. FinishRetiring finishes all that was begun under one lease.
absl::Status BeginRetiring(const Catalogue& run, std::string_view lease, std::string_view name,
                           const std::string& path);
absl::Status FinishRetiring(const Catalogue& run, std::string_view lease);

}  // namespace folder

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FOLDER_FOLDER_COMMIT_H_
