#ifndef TIEPOINT_SNAPSHOT_KEEPER_LINK_H_
#define TIEPOINT_SNAPSHOT_KEEPER_LINK_H_

#include <algorithm>
#include <functional>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/warnings.h"
#include "client/session/session.h"
#include "snapshot/keeper_socket.h"
#include "snapshot/snapshot_memory.h"
#include "tiepoint/client/options.h"

namespace tiepoint {

// A rank's dealings with its keeper. A keeper that fails costs a warning, and the job goes on
// without a rescue. Use it from one thread at a time.
class KeeperLink {
 public:
  // Collective. Hands `memory` over, and returns once the rescue is on record in the run. It fails
  // on all ranks if one cannot start or reach a keeper at all.
  static absl::StatusOr<KeeperLink> Open(
      Session& session, std::string_view target, const JobOptions& options,
      const absl::StatusOr<std::unique_ptr<SnapshotMemory>>& memory);

  // Takes what the keeper has said, waiting up to `limit` for the first. Warns if it has gone.
  void Check(absl::Duration limit = absl::ZeroDuration());
  // As last heard. It is off once the keeper has gone.
  const v1::KeeperMessage::Protection& protection() const { return protection_; }
  bool has_wrapper() const { return has_wrapper_; }
  // Returns a function by which any thread tells the keeper that all ranks have finished a
  // snapshot.
  std::function<void(uint64_t)> WholeTeller() const;
  // The rank begins a snapshot that is not a save's.
  void NoteSnapshot();

  // Tells it that the rank is done.
  void End();
  // After End: what has become of the rescue. It gives up sooner on a keeper that falls silent.
  absl::Status AwaitOutcome(const WaitOptions& wait, absl::Duration limit);

 private:
  explicit KeeperLink(const ConnectOptions& options)
      : warn_(OncePerTopic(options.on_warning)),
        longest_silence_(std::clamp(options.timeout, absl::Seconds(5), absl::Minutes(1))) {}

  absl::StatusOr<v1::KeeperMessage> Await(const WaitOptions& wait, absl::Duration limit);
  void GiveUp(const absl::Status& cause);

  WarningSink warn_;
  absl::Duration longest_silence_;
  std::shared_ptr<const KeeperSocket> socket_;
  v1::KeeperMessage::Protection protection_;
  bool has_wrapper_ = false;
  // What AwaitOutcome returns once the keeper has gone.
  absl::Status outcome_;
  bool has_snapshots_ = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SNAPSHOT_KEEPER_LINK_H_
