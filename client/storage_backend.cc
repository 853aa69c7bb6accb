#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/strip.h"
#include "client/run_backend.h"
#include "shard/status_macros.h"
#include "store/catalogue.h"
#include "store/commit.h"
#include "store/open_storage.h"

namespace tiepoint {
namespace {

class StorageBackend : public RunBackend {
 public:
  explicit StorageBackend(std::shared_ptr<Storage> storage) : run_(std::move(storage), "") {}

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
      const v1::Checkpoint& summary, std::shared_ptr<Holds> holds) override {
    // An interrupted overwrite may have left it elsewhere than under its name.
    const std::string_view folder =
        absl::StripPrefix(absl::StripPrefix(summary.path(), run_.storage().Locate("")), "/");
    return CheckpointReader::Open(summary, OpenerFor(run_.shared_storage(), std::string(folder)),
                                  /*nearby=*/run_.storage().bucket() == nullptr, std::move(holds));
  }

  std::unique_ptr<Lease> Hold(const std::string& id) override { return run_.Hold(id); }

  absl::Status Verify(std::string_view name, const WaitOptions& /*wait*/,
                      const ProgressFn& progress) override {
    TP_ASSIGN_OR_RETURN(const v1::Checkpoint summary, Get(name));
    const auto hold = Hold(summary.manifest().id());
    TP_ASSIGN_OR_RETURN(const auto reader, Open(summary, nullptr));
    return tiepoint::Verify(reader->stored(), progress);
  }

  absl::Status Delete(std::string_view name) override { return tiepoint::Delete(run_, name); }

  absl::Status SetPinned(std::string_view name, bool pinned) override {
    return tiepoint::SetPinned(run_, name, pinned);
  }

 private:
  const Catalogue run_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<RunBackend>> MakeStorageBackend(std::string_view root) {
  TP_ASSIGN_OR_RETURN(auto storage, OpenStorage(root));
  return std::make_shared<StorageBackend>(std::move(storage));
}

}  // namespace tiepoint
