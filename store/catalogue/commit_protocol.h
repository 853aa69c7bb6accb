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

// Takes it out of the listing if it passes CheckMayGo.
absl::Status Unlist(const Catalogue& run, const Listed& checkpoint, Removal removal);

// What commit.h leaves to each kind of storage, with the same contracts. Names have been checked.
// The implementations have no state.
class CommitProtocol {
 public:
  virtual ~CommitProtocol() = default;

  virtual absl::Status CheckFit(const Catalogue& run) const = 0;
  virtual absl::StatusOr<std::unique_ptr<Attempt>> Begin(const Catalogue& run,
                                                         CommitRequest request,
                                                         const FilePlan& plan) const = 0;
  // Afterwards the attempt cannot be committed, and if it has been, that is durable.
  virtual absl::Status Fence(const Catalogue& run, std::string_view name,
                             std::string_view attempt) const = 0;
  virtual absl::Status ClearDead(const Catalogue& run) const = 0;
  // Takes a checkpoint that has passed CheckMayGo out of the listing, unless it no longer passes.
  virtual absl::Status Unlist(const Catalogue& run, const Listed& checkpoint,
                              Removal removal) const = 0;
  virtual absl::Status SetPinned(const Catalogue& run, const Listed& checkpoint,
                                 bool pinned) const = 0;
  virtual absl::Status EmptyTrash(const Catalogue& run) const = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_COMMIT_PROTOCOL_H_
