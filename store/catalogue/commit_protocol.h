#ifndef TIEPOINT_STORE_CATALOGUE_COMMIT_PROTOCOL_H_
#define TIEPOINT_STORE_CATALOGUE_COMMIT_PROTOCOL_H_

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/commit.h"
#include "store/format/file_plan.h"
#include "store/format/stripped_files.h"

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

// Changes the files of one checkpoint where they lie. It never reaches a successor of that name.
class Revision {
 public:
  virtual ~Revision() = default;
  // Puts a file into the checkpoint, durably and in one step, in place of any that has its path.
  // After a failure, either may be there. `fill` is asked for its bytes in order.
  virtual absl::Status Put(const std::string& path, int64_t size, FillBytes fill) = 0;
  // Removes files of state/, which may be absent, once the manifest is durable. The caller should
  // then empty the trash.
  virtual absl::Status Remove(const std::set<std::string>& paths) = 0;
};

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
  // Calls `change`, unless the checkpoint has been replaced. Whoever was revising it and has died
  // or lost its lease can put nothing from then on.
  virtual absl::Status Revise(const Catalogue& run, const Listed& checkpoint,
                              absl::FunctionRef<absl::Status(Revision&)> change) const = 0;
  virtual absl::Status EmptyTrash(const Catalogue& run) const = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_COMMIT_PROTOCOL_H_
