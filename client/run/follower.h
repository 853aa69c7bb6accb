#ifndef TIEPOINT_CLIENT_RUN_FOLLOWER_H_
#define TIEPOINT_CLIENT_RUN_FOLLOWER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/options.h"
#include "client/run/run_backend.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

// Gives each commit of a run in order, and keeps the next few from being pruned meanwhile. One
// lease holds those that are yet to come too, so no commit can slip by between two looks. Use it
// from one thread at a time.
class Follower {
 public:
  struct Options {
    // How many unread commits are held, besides the one in hand.
    int hold = 0;
    // Begin after this commit, of which the sequence and the time count, and not with the oldest.
    std::optional<v1::Manifest> after;
    // With a rule, pass over what it would prune.
    v1::Retention wanted;
  };

  Follower(std::shared_ptr<RunBackend> run, Options options);

  // Waits for the next, for ever unless `wait` has a timeout. It warns of those that it has missed
  // or that do not open.
  absl::StatusOr<Checkpoint> Next(const WaitOptions& wait);

 private:
  void HoldAfter(int64_t sequence);
  // Nothing if there is none yet.
  absl::StatusOr<std::optional<Checkpoint>> TryNext();
  void WarnOfGap(const v1::Checkpoint& next, const std::vector<v1::Checkpoint>& all) const;
  void WarnOfLateCopies(const std::vector<v1::Checkpoint>& all);

  const std::shared_ptr<RunBackend> run_;
  const Options options_;
  std::optional<v1::Manifest> last_;
  // The ids in the last listing.
  std::optional<std::set<std::string>> listed_;
  std::optional<Checkpoint> in_hand_;
  std::unique_ptr<Lease> lease_;
  int64_t held_after_ = -1;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_RUN_FOLLOWER_H_
