#ifndef TIEPOINT_CLIENT_RUN_FOLLOWER_H_
#define TIEPOINT_CLIENT_RUN_FOLLOWER_H_

#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/run/run_backend.h"
#include "client/run/watching.h"

namespace tiepoint {

// Gives each commit on a run's line, in order. Use it from one thread at a time.
class Follower {
 public:
  // It holds the one in hand and those after it, `held` in all. It begins after `after`, of which
  // the sequence and the time count, or else with the oldest.
  Follower(std::shared_ptr<RunBackend> run, int held, std::optional<v1::Manifest> after);

  // Waits for the next, as Poll does. It warns of those that it has missed or that do not open.
  absl::StatusOr<Info> Next(const WaitOptions& wait);

 private:
  absl::Status Look();
  // False if there is none yet.
  absl::StatusOr<bool> OpenNext();
  void WarnOfLateCopies(const Listing& all);

  const std::shared_ptr<RunBackend> run_;
  const std::unique_ptr<CommitWatch> watch_;
  const bool holds_;
  MovingHold hold_;
  std::optional<v1::Manifest> last_;
  // What the last listing had after it. One listing serves for all of these.
  std::deque<std::shared_ptr<const Listed>> coming_;
  // The ids in that listing.
  std::optional<std::set<std::string>> listed_;
  std::shared_ptr<const CheckpointReader> in_hand_;
};

// The latest, as soon as there is one.
absl::StatusOr<Info> AwaitLatest(const std::shared_ptr<RunBackend>& run, const WaitOptions& wait);

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_RUN_FOLLOWER_H_
