#ifndef TIEPOINT_STORE_CATALOGUE_CATALOGUE_H_
#define TIEPOINT_STORE_CATALOGUE_CATALOGUE_H_

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/warnings.h"
#include "store/catalogue/lineage.h"
#include "store/catalogue/listed.h"
#include "store/catalogue/scan_cache.h"
#include "store/storage.h"

namespace tiepoint {

// The checkpoints of one run. The storage is the only record, so threads and processes may use one
// run at the same time. Copies share a cache of manifests. Folders that Tiepoint did not write are
// never listed. "latest" works as any name, and a name is checked before it becomes a path. line.h
// has the order of commits, and commit.h adds and removes them.
class Catalogue {
 public:
  // `run` is a checked name, or empty if the storage's root is the run.
  Catalogue(std::shared_ptr<Storage> storage, std::string run)
      : storage_(std::move(storage)), run_(std::move(run)) {}

  // A copy whose warnings go to `sink` and not to the log.
  Catalogue WithWarnings(WarningSink sink) const;
  void Warn(std::string_view topic, const std::string& message) const;

  // A copy whose events go to `sink`. Otherwise nobody is told of them.
  Catalogue WithEvents(EventSink sink) const;
  void Log(const std::string& message) const;

  // kInvalidArgument if the run's folder is itself a checkpoint.
  absl::Status CheckIsRun() const;

  struct Checked {
    std::vector<Listed> checkpoints;  // in the order of line.h
    std::vector<v1::Rollback> rollbacks;
  };
  // With `checks_files`, one that has a file of the wrong length is marked as damaged too.
  absl::StatusOr<Checked> List(bool checks_files = true) const;

  // Nothing if there is no such checkpoint. One that is asked for by name may be damaged; "latest"
  // fails instead if any manifest is, because that one might be the last.
  absl::StatusOr<std::optional<Listed>> Find(std::string_view name) const;
  absl::StatusOr<std::optional<Listed>> Find(const v1::Reference& wanted,
                                             bool with_state = false) const;
  // The same, but kNotFound for nothing.
  absl::StatusOr<Listed> Get(const v1::Reference& wanted, bool with_state = false) const;
  // The same, and fails for a damaged one.
  absl::StatusOr<Listed> GetReadable(const v1::Reference& wanted, bool with_state = false) const;

  // For the commit protocols, which go by stored names and do not look at the rest of the run.
  absl::StatusOr<std::optional<Listed>> FindStored(std::string_view stored_name) const;
  // What lies in `folder`, taken to be stored as `name`. Nothing if that is no checkpoint.
  absl::StatusOr<std::optional<Listed>> Examine(std::string_view name, std::string folder) const;

  // One look at the whole run. It reads only the manifests that are new or have changed.
  struct Scanned {
    Listing checkpoints;  // in order
    Lineage lineage;
    std::vector<Subfolder> subfolders;
  };
  absl::StatusOr<Scanned> Scan() const;
  // The run's own commits, oldest first, without those that may yet be undone. After a commit, give
  // its stored name: the commit has just scanned the run, and that is not done again.
  absl::StatusOr<Listing> ListSettled(std::string_view just_committed = {}) const;

  // Whether the storage has passed CheckFit.
  std::atomic<bool>& known_fit() const { return shared_->known_fit; }

  Storage& storage() const { return *storage_; }
  const std::shared_ptr<Storage>& shared_storage() const { return storage_; }
  // A path in the run, as a path in the storage.
  std::string Path(std::string_view path, std::string_view name = {}) const {
    return JoinPath(JoinPath(run_, path), name);
  }

 private:
  struct Shared {
    ScanCache cache;
    std::atomic<bool> known_fit = false;
  };

  // In catalogue_scan.cc.
  absl::StatusOr<Listing> ReadSubfolders(const std::vector<Subfolder>& subfolders) const;
  absl::Status DropUnreadableStrangers(Listing& found, const Lineage& lineage) const;
  absl::StatusOr<std::optional<Listed>> FindLatest(bool with_state) const;

  // These two set neither `pinned` nor the fields that Arrange sets.
  absl::StatusOr<std::optional<Listed>> ReadNamed(std::string_view name) const;
  absl::StatusOr<std::optional<Listed>> ReadFolder(std::string_view name, std::string folder) const;

  absl::StatusOr<std::optional<Listed>> WithFlags(std::optional<Listed> checkpoint) const;

  std::shared_ptr<Storage> storage_;
  std::string run_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  WarningSink warn_;
  EventSink log_;
};

// The names of the runs under a root, sorted.
absl::StatusOr<std::vector<std::string>> ListRuns(const std::shared_ptr<Storage>& storage);

// The damage that a checkpoint's summary records, as an error that names its path.
absl::Status DamageOf(const v1::Checkpoint& summary);

// kInvalidArgument, naming the run and the checkpoint that `path` stands for.
absl::Status NotARunError(std::string_view path);

// kFailedPrecondition, saying that the checkpoint is pinned.
absl::Status PinnedError(std::string_view name);

// kAborted, saying that another process has got there first.
absl::Status ReplacedError(std::string_view name);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_CATALOGUE_H_
