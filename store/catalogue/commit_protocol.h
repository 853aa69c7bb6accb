#ifndef TIEPOINT_STORE_CATALOGUE_COMMIT_PROTOCOL_H_
#define TIEPOINT_STORE_CATALOGUE_COMMIT_PROTOCOL_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/commit.h"
#include "store/format/file_plan.h"

namespace tiepoint {

// The two implementations of commit.h. Names have been checked.

enum class Removal {
  kDelete,  // asked for by name: it goes even while it is read, and a folder goes whole
  kPrune,
};

// Writes or removes the pin of a checkpoint that was just found.
absl::Status WritePin(const Catalogue& run, const Listed& checkpoint, bool pinned);

// Whether what is now `found` is still the `wanted` checkpoint, by its fingerprint, and free to go.
// kFailedPrecondition or kAborted says why not.
absl::Status CheckMayGo(const Catalogue& run, const Listed& found, std::string_view wanted,
                        Removal removal);

namespace folder {

absl::StatusOr<std::unique_ptr<Attempt>> Begin(const Catalogue& run, std::string name,
                                               bool overwrite, const FilePlan& plan);
absl::Status Fence(const Catalogue& run, std::string_view attempt);
absl::Status ClearDead(const Catalogue& run);

// In folder_probe.cc.
absl::Status CheckFit(const Catalogue& run);

// In folder_removal.cc.
absl::Status Unlist(const Catalogue& run, const Listed& checkpoint, Removal removal);
// Finishes an Unlist from its folder in kLeavingFolder.
absl::Status FinishLeaving(const Catalogue& run, std::string_view holder, Removal removal);
// Moves a file or folder, if it exists, into the trash.
absl::Status Discard(const Catalogue& run, std::string_view path);

// In folder_retirement.cc. The first takes `path`, which was the checkpoint `name` and has durably
// left the listing. The second finishes all that was begun under one lease.
absl::Status BeginRetiring(const Catalogue& run, std::string_view lease, std::string_view name,
                           const std::string& path);
absl::Status FinishRetiring(const Catalogue& run, std::string_view lease);

}  // namespace folder

namespace objects {

// In condition_probe.cc. Tries whether the store can take a save safely, and leaves nothing behind.
// A failure names the fault. Once a bucket has passed, this makes no request. A folder passes.
// Begin calls it too.
absl::Status CheckFit(const Catalogue& run);

absl::StatusOr<std::unique_ptr<Attempt>> Begin(const Catalogue& run, std::string name,
                                               bool overwrite, const FilePlan& plan);
absl::Status Fence(const Catalogue& run, std::string_view name, std::string_view attempt);
absl::Status ClearDead(const Catalogue& run);
absl::Status Unlist(const Catalogue& run, const Listed& checkpoint, Removal removal);
absl::Status SetPinned(const Catalogue& run, std::string_view name, bool pinned);

}  // namespace objects
}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_COMMIT_PROTOCOL_H_
