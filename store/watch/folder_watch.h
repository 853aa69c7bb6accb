#ifndef TIEPOINT_STORE_WATCH_FOLDER_WATCH_H_
#define TIEPOINT_STORE_WATCH_FOLDER_WATCH_H_

#include <chrono>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/posix.h"
#include "store/storage.h"

namespace tiepoint {

// Tells, through one inotify instance, which runs of a storage may have a new commit.
//
// It listens for an attempt to give up its lease. The rename of a commit would come too early,
// since that is undone if the sync after it fails. Readers keep their leases elsewhere, and wake
// nobody.
//
// It hears nothing of other hosts, of an object store, or of a saver that dies right after its
// commit, and the kernel may have no instance or watch to spare. So the caller must also poll.
//
// One thread at a time may wait, and any may interrupt.
class FolderWatch {
 public:
  // Checked names, or the empty one for the storage's root. Their folders need not exist.
  using Runs = std::set<std::string>;

  explicit FolderWatch(std::shared_ptr<const Storage> storage);

  // Those of `runs` that have news since the last call. It may return early with none. A run also
  // has news when its watch begins or moves to other folders, as a commit may have come before.
  Runs Wait(const Runs& runs, absl::Duration limit);
  // Ends the wait that is under way, or else the next.
  void Interrupt() const;

 private:
  using Clock = std::chrono::steady_clock;

  // One folder on the way down to a run's leases.
  struct Step {
    int watch;
    std::string next;  // empty in the last

    friend bool operator==(const Step&, const Step&) = default;
  };

  // Watches the folders that the runs have now, and no others.
  void Place(const Runs& runs, Runs& news);
  std::vector<Step> WatchWayTo(const std::string& run) const;
  // True if a folder on some way may have come or gone.
  bool ReadEvents(Runs& news) const;

  const std::shared_ptr<const Storage> storage_;
  const Descriptor interrupts_;
  Descriptor inotify_;
  std::map<std::string, std::vector<Step>> ways_;
  Clock::time_point placed_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_WATCH_FOLDER_WATCH_H_
