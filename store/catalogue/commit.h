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
#include "store/catalogue/naming.h"
#include "store/format/contents.h"
#include "store/format/file_plan.h"
#include "store/storage.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

// Adding and removing commits. The protocols are at the tops of folder_commit.cc and
// object_commit.cc. Any number of threads and processes may change one run at the same time.

// One try at a save: files that either become the checkpoint or are discarded, which the destructor
// does. It also takes apart the checkpoint that was overwritten, which can take long. The caller
// should then empty the trash. Use it from one thread at a time.
class Attempt {
 public:
  // Begins the planned files. kAlreadyExists if naming.h does not give it the name.
  static absl::StatusOr<std::unique_ptr<Attempt>> Begin(const Catalogue& run, CommitRequest request,
                                                        const FilePlan& plan);

  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;
  virtual ~Attempt() = default;

  // Also the id of the checkpoint.
  const std::string& id() const { return id_; }
  // In the storage. The plan's paths are within it.
  virtual std::string folder() const = 0;
  // They match the plan's, and are to be written and finished before Commit.
  const std::vector<SharedFile>& files() const { return files_; }

  // In a folder: makes a file of another checkpoint one of this, at no cost.
  virtual absl::Status TakeOver(const Listed& /*other*/, const std::string& /*path*/) {
    return absl::UnimplementedError("only a checkpoint in a folder can be amended");
  }

  // Returns once the checkpoint is durable. After a failure it is not listed, and what it was to
  // replace still is, unless the kind is ErrorKind::kOutcomeUnknown. Call it once.
  virtual absl::StatusOr<v1::Checkpoint> Commit(Contents contents) = 0;

 protected:
  Attempt(Catalogue run, CommitRequest request);

  // Completes the manifest and returns its text. A copy, an amendment and an average come with a
  // sequence number. Any other manifest claims the run's next one.
  absl::StatusOr<std::string> Stamp(v1::Manifest& manifest, const Destination& destination) const;
  v1::Checkpoint Summarise(v1::Manifest manifest, const Destination& destination) const;

  const Catalogue run_;
  Storage& storage_;
  const CommitRequest request_;
  const std::string id_;
  std::vector<SharedFile> files_;
};

// Makes sure that an attempt can no longer be committed. Returns its checkpoint, now durable, if it
// has been.
absl::StatusOr<std::optional<v1::Checkpoint>> Recall(const Catalogue& run, std::string_view name,
                                                     std::string_view attempt);

// A job that can be fenced announces each attempt in a file that holds its name, and then sees that
// it is not fenced. Whoever fences it calls this afterwards, with the files' path up to the
// attempt's id. So one of the two always sees the other. True if any had been committed.
absl::StatusOr<bool> RecallAnnounced(const Catalogue& run, std::string_view folder,
                                     std::string_view prefix);

absl::Status SetPinned(const Catalogue& run, const v1::Reference& wanted, bool pinned);

// kFailedPrecondition if it is pinned.
absl::Status Delete(const Catalogue& run, const v1::Reference& wanted);

// Tries what a commit needs of the storage, and leaves nothing behind. The failure says what it
// lacks.
absl::Status CheckFit(const Catalogue& run);

// Undoes or finishes what dead processes left half done. Live ones are left alone.
absl::Status ClearDeadAttempts(const Catalogue& run);

absl::Status EmptyTrash(const Catalogue& run);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_COMMIT_H_
