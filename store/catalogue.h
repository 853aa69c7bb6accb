#ifndef TIEPOINT_STORE_CATALOGUE_H_
#define TIEPOINT_STORE_CATALOGUE_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/storage.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

// A checkpoint as the catalogue finds it.
struct Listed {
  std::string folder;  // in the storage
  v1::Checkpoint summary;

  // False if somebody has copied, renamed or linked it to this name.
  bool IsOriginal() const { return summary.manifest().name() == summary.name(); }
};

// The checkpoints of one run. It keeps no state: the storage is the only record, so threads and
// processes may use one run at the same time. Folders that Tiepoint did not write are never listed
// or touched. "latest" works as any name, and a name is checked before it becomes a path.
class Catalogue {
 public:
  // `run` is a checked name, or empty if the storage's root is the run.
  Catalogue(std::shared_ptr<Storage> storage, std::string run)
      : storage_(std::move(storage)), run_(std::move(run)) {}

  // The damaged ones by name, then the others by sequence number.
  absl::StatusOr<std::vector<Listed>> List() const;

  // Nothing if there is no such checkpoint. One that is asked for by name may be damaged; "latest"
  // fails instead if any is, because that one might be the last.
  absl::StatusOr<std::optional<Listed>> Find(std::string_view name) const;
  // The same, but kNotFound for nothing.
  absl::StatusOr<Listed> Get(std::string_view name) const;
  // The same, and fails for a damaged one.
  absl::StatusOr<Listed> GetReadable(std::string_view name) const;

  // What lies in `folder`, taken to be called `name`. Nothing if that is no checkpoint.
  absl::StatusOr<std::optional<Listed>> Examine(std::string_view name, std::string folder) const;

  // Keeps the checkpoint with this id from being pruned while the lease exists. The caller must
  // then see that it is still there. Null if no lease can be written, as on a read-only mount.
  std::unique_ptr<Lease> Hold(std::string_view id) const;
  // Also removes the leases of dead readers.
  absl::StatusOr<bool> IsHeld(std::string_view id) const;

  Storage& storage() const { return *storage_; }
  const std::shared_ptr<Storage>& shared_storage() const { return storage_; }
  // A path in the run, as a path in the storage.
  std::string Path(std::string_view path, std::string_view name = {}) const {
    return JoinPath(JoinPath(run_, path), name);
  }

 private:
  absl::StatusOr<std::vector<std::string>> ListNames() const;
  absl::StatusOr<std::vector<Listed>> FindAll(const std::vector<std::string>& names) const;
  // As List, but looks again if the run may have changed meanwhile.
  absl::StatusOr<std::vector<Listed>> ListSteadily() const;
  absl::StatusOr<std::optional<Listed>> FindNamed(std::string_view name) const;

  std::shared_ptr<Storage> storage_;
  std::string run_;
};

// The names of the runs under a root, sorted.
absl::StatusOr<std::vector<std::string>> ListRuns(const std::shared_ptr<Storage>& storage);

// kFailedPrecondition, saying that the checkpoint is pinned.
absl::Status PinnedError(std::string_view name);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_H_
