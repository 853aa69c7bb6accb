#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "client/run/run_backend.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/commit.h"
#include "store/names.h"
#include "store/open_storage.h"

namespace tiepoint {
namespace {

class StorageBackend : public RunBackend {
 public:
  StorageBackend(const std::shared_ptr<Storage>& storage, const ConnectOptions& options)
      : RunBackend(storage->Locate(""), options),
        run_(Catalogue(storage, "").WithWarnings(warn()).WithEvents(log())) {}

  absl::StatusOr<std::vector<v1::Checkpoint>> List() override {
    TP_ASSIGN_OR_RETURN(std::vector<Listed> listed, run_.List());
    std::vector<v1::Checkpoint> summaries;
    summaries.reserve(listed.size());
    for (Listed& checkpoint : listed) summaries.push_back(std::move(checkpoint.summary));
    return summaries;
  }

  absl::StatusOr<v1::Checkpoint> Get(std::string_view name) override {
    TP_ASSIGN_OR_RETURN(Listed found, run_.GetReadable(name));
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

  std::unique_ptr<Lease> Hold(const std::string& id, const std::string& name) override {
    return run_.Hold(id, name);
  }

  absl::Status Verify(std::string_view name, const WaitOptions& /*wait*/,
                      const ProgressFn& progress) override {
    TP_ASSIGN_OR_RETURN(const v1::Checkpoint summary, Get(name));
    const auto hold = Hold(summary.manifest().id(), summary.name());
    TP_ASSIGN_OR_RETURN(const auto reader, OpenFiles(summary, {}));
    return tiepoint::Verify(reader->stored(), progress);
  }

  absl::Status Delete(std::string_view name) override { return tiepoint::Delete(run_, name); }

  absl::Status SetPinned(std::string_view name, bool pinned) override {
    return tiepoint::SetPinned(run_, name, pinned);
  }

  absl::Status Prune(std::string_view name) override { return PruneNamed(run_, name); }

 private:
  const Catalogue run_;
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
