#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "client/run/run_backend.h"
#include "store/admin/run_admin.h"
#include "store/catalogue/added_files.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/holds.h"
#include "store/catalogue/rollback.h"
#include "store/names.h"
#include "store/open_storage.h"
#include "store/watch/folder_watch.h"

namespace tiepoint {
namespace {

class StorageWatch : public CommitWatch {
 public:
  explicit StorageWatch(std::shared_ptr<const Storage> storage) : folders_(std::move(storage)) {}

  bool Wait(absl::Duration limit) override { return !folders_.Wait({""}, limit).empty(); }

 private:
  FolderWatch folders_;
};

class StorageBackend : public RunBackend {
 public:
  StorageBackend(const std::shared_ptr<Storage>& storage, const ConnectOptions& options)
      : RunBackend(storage->Locate(""), options),
        run_(Catalogue(storage, "").WithWarnings(warn()).WithEvents(log())) {}

  absl::StatusOr<RunListing> List(bool checks_files) override {
    TP_ASSIGN_OR_RETURN(Catalogue::Checked checked, run_.List(checks_files));
    RunListing listing{.rollbacks = std::move(checked.rollbacks)};
    for (Listed& one : checked.checkpoints)
      listing.checkpoints.push_back(std::make_shared<Listed>(std::move(one)));
    return listing;
  }

  absl::StatusOr<v1::Checkpoint> Get(const CheckpointRef& wanted, bool with_state) override {
    TP_ASSIGN_OR_RETURN(Listed found, run_.GetReadable(ToReference(wanted), with_state));
    return std::move(found.summary);
  }

  absl::StatusOr<std::shared_ptr<const CheckpointReader>> OpenFiles(
      const v1::Checkpoint& summary, const CheckpointReader::Setting& setting) override {
    // An interrupted overwrite may have left it elsewhere than under its name.
    const std::string_view folder =
        absl::StripPrefix(absl::StripPrefix(summary.path(), run_.storage().Locate("")), "/");
    return CheckpointReader::Open(summary, OpenerFor(run_.shared_storage(), std::string(folder)),
                                  /*nearby=*/run_.storage().traits().is_file_system, setting);
  }

  absl::StatusOr<v1::ListFilesResponse> ListFiles(const CheckpointRef& wanted) override {
    TP_ASSIGN_OR_RETURN(const Listed found, run_.GetReadable(ToReference(wanted)));
    return tiepoint::ListFiles(run_.storage(), found);
  }

  std::unique_ptr<Lease> Hold(v1::HoldRequest request) override {
    return request.count() > 0 ? HoldAfter(run_, request.after(), request.count())
                               : tiepoint::Hold(run_, request.id(), request.name());
  }

  std::unique_ptr<CommitWatch> Watch() override {
    return std::make_unique<StorageWatch>(run_.shared_storage());
  }

  absl::Status Verify(const CheckpointRef& wanted, const WaitOptions& /*wait*/,
                      const ProgressFn& progress) override {
    return admin_.Verify(ToReference(wanted), progress);
  }
  absl::StatusOr<v1::Checkpoint> Strip(const CheckpointRef& wanted, const WaitOptions& /*wait*/,
                                       const ProgressFn& progress) override {
    return admin_.Strip(ToReference(wanted), progress);
  }
  absl::StatusOr<v1::RunSummary> Summarise() override { return admin_.Summarise(); }

  absl::Status Delete(const CheckpointRef& wanted) override {
    return tiepoint::Delete(run_, ToReference(wanted));
  }
  absl::Status SetPinned(const CheckpointRef& wanted, bool pinned) override {
    return tiepoint::SetPinned(run_, ToReference(wanted), pinned);
  }
  absl::Status PruneNamed(std::string_view name) override { return admin_.PruneNamed(name); }
  absl::Status Prune(const v1::Retention& retention) override { return admin_.Prune(retention); }
  absl::StatusOr<v1::Checkpoint> RollBack(const CheckpointRef& target) override {
    return tiepoint::RollBack(run_, ToReference(target));
  }
  absl::Status CopyRollback(const v1::Rollback& rollback) override {
    return tiepoint::CopyRollback(run_, rollback);
  }
  // Only jobs save, and they go through their coordinator.
  absl::Status CheckSaveName(const v1::Save& /*save*/) override { return absl::OkStatus(); }

 private:
  static v1::Reference ToReference(const CheckpointRef& one) {
    return ReferenceTo(one.name, one.id);
  }

  const Catalogue run_;
  const RunAdmin admin_{run_};
};

}  // namespace

absl::StatusOr<std::shared_ptr<RunBackend>> MakeStorageBackend(std::string_view root,
                                                               const ConnectOptions& options) {
  TP_ASSIGN_OR_RETURN(auto storage, OpenStorage(root));
  // Release 1 saved into a checkpoint's folder if it was told to, and what is there must open.
  if (storage->traits().is_file_system && !storage->Exists(kPrivateFolder).value_or(true))
    TP_RETURN_IF_ERROR(Catalogue(storage, "").CheckIsRun());
  return std::make_shared<StorageBackend>(storage, options);
}

}  // namespace tiepoint
