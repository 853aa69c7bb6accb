#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "client/run_backend.h"
#include "shard/status_macros.h"
#include "store/catalogue.h"
#include "store/folder_storage.h"

namespace tiepoint {
namespace {

class FolderBackend : public RunBackend {
 public:
  explicit FolderBackend(std::shared_ptr<Storage> storage) : run_(std::move(storage), "") {}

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

  absl::StatusOr<std::shared_ptr<const CheckpointReader>> Open(
      const v1::Checkpoint& summary) override {
    return OpenInFolder(summary);
  }

  absl::Status Verify(std::string_view name, const WaitOptions& /*wait*/,
                      const ProgressFn& progress) override {
    TP_ASSIGN_OR_RETURN(const v1::Checkpoint summary, Get(name));
    TP_ASSIGN_OR_RETURN(const auto reader, Open(summary));
    return tiepoint::Verify(reader->stored(), progress);
  }

  absl::Status Delete(std::string_view name) override { return run_.Delete(name); }

  absl::Status SetPinned(std::string_view name, bool pinned) override {
    return run_.SetPinned(name, pinned);
  }

 private:
  const Catalogue run_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<RunBackend>> MakeFolderBackend(std::string_view folder) {
  TP_ASSIGN_OR_RETURN(auto storage, OpenFolderStorage(folder));
  return std::make_shared<FolderBackend>(std::move(storage));
}

absl::StatusOr<std::shared_ptr<const CheckpointReader>> OpenInFolder(
    const v1::Checkpoint& summary) {
  TP_ASSIGN_OR_RETURN(auto storage, OpenFolderStorage(summary.path()));
  return CheckpointReader::Open(summary, OpenerFor(std::move(storage), ""), /*nearby=*/true);
}

}  // namespace tiepoint
