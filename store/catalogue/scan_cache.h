#ifndef TIEPOINT_STORE_CATALOGUE_SCAN_CACHE_H_
#define TIEPOINT_STORE_CATALOGUE_SCAN_CACHE_H_

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "store/catalogue/listed.h"
#include "store/storage.h"

namespace tiepoint {

// What the last scan of a run has read, so that the next reads only the manifests that have
// changed. Threads may share it.
class ScanCache {
 public:
  using Clock = std::chrono::steady_clock;

  // For each subfolder, what was read at its version, or null.
  Listing Recall(std::span<const Subfolder> subfolders) const;
  // `found` matches `subfolders`, and is null where there is no checkpoint.
  void Remember(std::span<const Subfolder> subfolders, const Listing& found);

  // The result of a whole scan that began at `start`.
  void SetLast(Listing listing, Clock::time_point start);
  std::optional<Listing> Last(absl::Duration max_age) const;

  // Those of `listing` that have not been seen to outlast the attempts that committed them.
  Listing Unsettled(const Listing& listing) const;
  void Settle(const std::shared_ptr<const Listed>& checkpoint);

 private:
  struct Entry {
    std::string version;
    std::shared_ptr<const Listed> checkpoint;
    bool settled = false;
    bool seen = false;  // by the scan that is being remembered
  };

  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, Entry> by_name_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::pair<Listing, Clock::time_point>> last_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_SCAN_CACHE_H_
