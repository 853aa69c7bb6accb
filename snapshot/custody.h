#ifndef TIEPOINT_SNAPSHOT_CUSTODY_H_
#define TIEPOINT_SNAPSHOT_CUSTODY_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/save/prepared_save.h"
#include "snapshot/packer.h"

namespace tiepoint {

// Where a rank's snapshots lie, and what becomes of them. It belongs to the caller's thread, except
// where a method says otherwise.
class Custody {
 public:
  enum class Use {
    kSave,    // an asynchronous save works from it, until NoteSaved
    kRescue,  // it is committed only if the job ends
  };

  virtual ~Custody() = default;

  // Refuses at once what cannot fit, and gets room for this many bytes ready in the background.
  // With a `copier`, it pins them too.
  virtual absl::Status Prepare(int64_t bytes, std::shared_ptr<DeviceCopier> copier) = 0;
  // Whether to take the next snapshot for a rescue, or to skip it. No copy may be under way.
  virtual absl::StatusOr<bool> IsReady(const WaitOptions& /*wait*/) { return true; }
  // Begins the next snapshot, of `state`, by having `packer` pack the save's fragments.
  virtual absl::Status Begin(const State& state, PreparedSave& save, Use use, Packer& packer,
                             const WaitOptions& wait) = 0;
  // Ends it, on any thread, once its last bytes have been copied or have failed to be.
  virtual absl::Status Finish(const absl::Status& copied) { return copied; }
  // In place of a snapshot that this rank cannot begin.
  virtual void Skip() {}

  // Before a save that works from the state itself.
  virtual void NoteSaving(const State& /*state*/, const PreparedSave& /*save*/) {}
  // After any save, on its thread.
  virtual void NoteSaved(const absl::StatusOr<Info>& /*result*/) {}
  // After a load. `voids` is as LoadOptions::voids_snapshot.
  virtual void NoteLoaded(const State& /*destination*/, std::optional<bool> /*voids*/) {}

  // The rank is closing, and no save is running.
  virtual void End(const WaitOptions& /*wait*/) {}
  // After End: waits for the commit of the last snapshot. False if none was to be committed.
  virtual absl::StatusOr<bool> AwaitRescue(const WaitOptions& /*wait*/) { return false; }
  // Whether `tiepoint run` waits for the rescue, whatever the rank does.
  virtual bool IsAwaitedByWrapper() const { return false; }
};

// One buffer that ends with the rank, and is used again for each save.
std::unique_ptr<Custody> MakePrivateCustody();

}  // namespace tiepoint

#endif  // TIEPOINT_SNAPSHOT_CUSTODY_H_
