#ifndef TIEPOINT_WRAPPER_KEEPERS_H_
#define TIEPOINT_WRAPPER_KEEPERS_H_

#include <sys/types.h>

#include <chrono>
#include <list>

#include "absl/functional/function_ref.h"
#include "snapshot/keeper_socket.h"

namespace tiepoint {

// Follows each rank's keeper to the end of the rescue, through the rank's own end of their
// connection. It prints what a rank that has died could not: that its rescue has failed.
class WrappedKeepers {
 public:
  void Add(pid_t rank, KeeperSocket socket);
  void NoteSnapshots(pid_t rank);
  // The rank has heard the outcome itself, or has given up on it.
  void NoteClosed(pid_t rank);

  void Update(absl::FunctionRef<bool(pid_t)> is_running);

  bool have_ended() const { return keepers_.empty(); }
  bool have_failed() const { return have_failed_; }
  bool hold_snapshots() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Keeper {
    pid_t rank;
    KeeperSocket socket;
    Clock::time_point last_heard = Clock::now();
    bool holds_snapshots = false;
    bool owes_outcome = true;
  };

  // True once the keeper has ended.
  bool Listen(Keeper& keeper);

  std::list<Keeper> keepers_;
  bool have_failed_ = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_WRAPPER_KEEPERS_H_
