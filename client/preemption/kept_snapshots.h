#ifndef TIEPOINT_CLIENT_PREEMPTION_KEPT_SNAPSHOTS_H_
#define TIEPOINT_CLIENT_PREEMPTION_KEPT_SNAPSHOTS_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <thread>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/warnings.h"
#include "tiepoint/client/info.h"
#include "tiepoint/client/options.h"
#include "client/preemption/keeper_link.h"
#include "client/preemption/snapshot_memory.h"
#include "client/save/prepared_save.h"
#include "client/save/snapshot.h"
#include "client/session/reduce_stream.h"
#include "client/session/session.h"

namespace tiepoint {

// The snapshots of a rank whose job may be rescued. They are numbered from 1, and take turns in two
// buffers. One is written over only when the other is whole on all ranks, or is being saved. So a
// kill at any instant leaves one that all ranks have.
//
// It belongs to the caller's thread, except where a method says otherwise.
class KeptSnapshots {
 public:
  // Of which the copies that may wait are still to be made.
  struct Begun {
    int buffer = 0;
    ByteRange record;
    v1::Contribution contribution;
  };

  // Collective.
  static absl::StatusOr<std::unique_ptr<KeptSnapshots>> Start(Session& session,
                                                              std::string_view target,
                                                              const JobOptions& options);

  // Refuses at once what cannot fit, and gets the buffers ready in the background.
  absl::Status Prepare(int64_t bytes);

  // Whether some of the work is for the background.
  static bool Overlaps(const PreparedSave& save, const SaveOptions& options);
  // Takes the next snapshot. The copies that may wait are made in the background.
  absl::Status Take(PreparedSave save, const SaveOptions& options);
  // In place of one that this rank cannot take.
  void Skip();
  // Until those copies have been made.
  absl::Status AwaitCopies(const WaitOptions& wait);

  // For an asynchronous save, which then points into a buffer that stays as it is until NoteSaved.
  absl::StatusOr<Begun> BeginForSave(PreparedSave& save, const WaitOptions& wait);
  // Any thread may call it.
  absl::Status Complete(const Begun& begun, const std::function<absl::Status()>& on_copied);
  // Before any save: it makes the snapshots so far needless.
  void NoteSaving() {
    saves_.set_reported_covers(count_);
    saves_.clear_reported_attempt();
  }
  // After it, on its thread.
  void NoteSaved(const absl::StatusOr<Info>& result);

  // The rank is done. The keepers commit the last snapshot if any rank says so.
  void End(bool commit, const WaitOptions& wait);
  // No save may be running.
  bool has_unsaved_snapshot() const { return count_ > saves_.covered(); }
  KeeperLink& keeper() { return keeper_; }

 private:
  KeptSnapshots(std::unique_ptr<SnapshotMemory> memory, KeeperLink keeper, Session& session,
                const JobOptions& options);

  // Skips the snapshot if it fails.
  absl::StatusOr<Begun> Begin(PreparedSave& save, const WaitOptions& wait);
  absl::StatusOr<Begun> CopyInto(int buffer, PreparedSave& save);
  // Learns whether all ranks have the last snapshot.
  absl::Status SettleLast(const WaitOptions& wait);

  const std::unique_ptr<SnapshotMemory> memory_;
  KeeperLink keeper_;
  const WarningSink warn_;
  ReduceStream finished_;
  std::array<Snapshot, SnapshotMemory::kBuffers> copies_;
  uint64_t count_ = 0;
  int last_buffer_ = -1;  // unless that snapshot is settled
  int whole_buffer_ = 1;
  std::atomic<int> saving_buffer_ = -1;
  // Belongs to the thread that saves.
  v1::SavesSoFar saves_;
  std::atomic<bool> is_copying_ = false;
  // Last, so that it ends first. It prepares the buffers, or makes the late copies.
  std::jthread background_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_PREEMPTION_KEPT_SNAPSHOTS_H_
