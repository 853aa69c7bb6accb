#ifndef TIEPOINT_STORE_COMMIT_H_
#define TIEPOINT_STORE_COMMIT_H_

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue.h"
#include "store/contents.h"
#include "store/storage.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

// One try at a save: a staging folder that either becomes the checkpoint or is discarded. The
// protocol is at the top of commit.cc. Use it from one thread.
class Attempt {
 public:
  // Makes a staging folder with these subfolders. kAlreadyExists if the name is taken and may not
  // be overwritten.
  static absl::StatusOr<std::unique_ptr<Attempt>> Begin(Catalogue run, std::string name,
                                                        bool overwrite,
                                                        std::set<std::string> folders);

  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;
  // Moves what is left in staging into the trash, which the caller should then empty.
  ~Attempt();

  // Also the id of the checkpoint.
  const std::string& id() const { return id_; }
  // Where the planned files are to be written and finished before Commit.
  const std::string& staging() const { return staging_; }

  // Returns once the checkpoint is durable. After a failure it is not listed, and what it was to
  // replace still is, unless the kind is ErrorKind::kOutcomeUnknown. Call it once.
  absl::StatusOr<v1::Checkpoint> Commit(Contents contents);

 private:
  Attempt(Catalogue run, std::string name, bool overwrite, std::set<std::string> folders);

  // Whether there is a checkpoint to replace.
  absl::StatusOr<bool> CheckTarget() const;
  absl::StatusOr<int64_t> ClaimSequence() const;
  absl::Status Publish();
  absl::Status Replace();
  absl::Status Settle(absl::Status status, absl::FunctionRef<absl::Status()> undo);

  const Catalogue run_;
  Storage& storage_;
  const std::string name_;
  const bool overwrite_;
  const std::set<std::string> folders_;
  const std::string id_;
  const std::string staging_;
  std::unique_ptr<Lease> lease_;
  bool may_discard_ = true;
};

// Moves the staging folders of dead attempts into the trash, and empties it. Also finishes or
// undoes an overwrite that was interrupted. Live attempts, of any process, are left alone.
absl::Status ClearDeadAttempts(const Catalogue& run);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_COMMIT_H_
