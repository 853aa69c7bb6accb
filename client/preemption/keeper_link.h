#ifndef TIEPOINT_CLIENT_PREEMPTION_KEEPER_LINK_H_
#define TIEPOINT_CLIENT_PREEMPTION_KEEPER_LINK_H_

#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/warnings.h"
#include "tiepoint/client/options.h"
#include "client/preemption/keeper_socket.h"
#include "client/preemption/snapshot_memory.h"
#include "client/session/session.h"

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

  // Warns if the keeper has gone.
  void Check();
  // Tells it that the rank is done, and whether to commit the last snapshot.
  void End(bool commit);
  // After End: what has become of the rescue.
  absl::Status AwaitOutcome(const WaitOptions& wait, absl::Duration limit);

 private:
  explicit KeeperLink(const ConnectOptions& options) : warn_(OncePerTopic(options.on_warning)) {}

  absl::StatusOr<v1::KeeperMessage> Await(const WaitOptions& wait, absl::Duration limit) const;
  void GiveUp(const absl::Status& cause);

  WarningSink warn_;
  std::optional<KeeperSocket> socket_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_PREEMPTION_KEEPER_LINK_H_
