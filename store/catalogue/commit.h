#ifndef TIEPOINT_STORE_CATALOGUE_COMMIT_H_
#define TIEPOINT_STORE_CATALOGUE_COMMIT_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue/catalogue.h"
#include "store/format/contents.h"
#include "store/format/file_plan.h"
#include "store/storage.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

// Everything that changes a run. The protocols are at the tops of folder_commit.cc and
// object_commit.cc. Any number of threads and processes may change one run at the same time.

// One try at a save: files that either become the checkpoint or are discarded, which the destructor
// does. It also takes apart the checkpoint that was overwritten, which can take long. The caller
// should then empty the trash. Use it from one thread at a time.
class Attempt {
 public:
  // Begins the planned files. kAlreadyExists if the name is taken and may not be overwritten.
  static absl::StatusOr<std::unique_ptr<Attempt>> Begin(const Catalogue& run, std::string name,
                                                        bool overwrite, const FilePlan& plan);

  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;
  virtual ~Attempt() = default;

  // Also the id of the checkpoint.
  const std::string& id() const { return id_; }
  // They match the plan's, and are to be written and finished before Commit.
  const std::vector<SharedFile>& files() const { return files_; }

  // Returns once the checkpoint is durable. After a failure it is not listed, and what it was to
  // replace still is, unless the kind is ErrorKind::kOutcomeUnknown. Call it once.
  virtual absl::StatusOr<v1::Checkpoint> Commit(Contents contents) = 0;

 protected:
  Attempt(Catalogue run, std::string name);

  // Completes the manifest and returns its text. It claims a sequence number unless the manifest
  // has one, as that of a copy or an amendment does.
  absl::StatusOr<std::string> Stamp(v1::Manifest& manifest) const;
  v1::Checkpoint Summarise(v1::Manifest manifest) const;
  absl::Status NameTaken(std::string_view advice) const;

  const Catalogue run_;
  Storage& storage_;
  const std::string name_;
  const std::string id_;
  std::vector<SharedFile> files_;
};

// Makes sure that an attempt can no longer be committed. Returns its checkpoint, now durable, if it
// has been.
absl::StatusOr<std::optional<v1::Checkpoint>> Recall(const Catalogue& run, std::string_view name,
                                                     std::string_view attempt);

absl::Status SetPinned(const Catalogue& run, std::string_view name, bool pinned);

// kFailedPrecondition if it is pinned.
absl::Status Delete(const Catalogue& run, std::string_view name);

// Unlists what `retention` does not keep, unless it is being read. Files that somebody else has put
// into a checkpoint stay where they are. A checkpoint counts only once its Attempt has ended. The
// caller should then empty the trash.
absl::Status Prune(const Catalogue& run, const v1::Retention& retention,
                   std::string_view just_committed = {});

// Prunes only what earlier rescues have committed.
absl::Status PruneRescues(const Catalogue& run);

// Prunes only what a mirror has copied here.
absl::Status PruneMirrored(const Catalogue& run, const v1::Retention& retention,
                           std::string_view just_copied);

// Prunes one checkpoint, for a caller with a rule of its own, and empties the trash. It is no
// failure if the checkpoint is absent or is spared, as one that is pinned, copied or being read is.
absl::Status PruneNamed(const Catalogue& run, std::string_view name);

// Tries what a commit needs of the storage, and leaves nothing behind. The failure says what it
// lacks.
absl::Status CheckFit(const Catalogue& run);

// Undoes or finishes what dead processes left half done. Live ones are left alone.
absl::Status ClearDeadAttempts(const Catalogue& run);

absl::Status EmptyTrash(const Catalogue& run);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_COMMIT_H_
