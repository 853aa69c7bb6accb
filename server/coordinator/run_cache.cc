#include "server/coordinator/run_cache.h"

#include <algorithm>
#include <cstddef>
#include <string>

#include "base/status_macros.h"
#include "store/names.h"

namespace tiepoint {

absl::StatusOr<Catalogue> RunCache::Open(const std::string& run) {
  constexpr size_t kMostRemembered = 64;
  if (!options_.root_is_run) TP_RETURN_IF_ERROR(CheckName("run", run));
  const std::string name = options_.root_is_run ? "" : run;
  const absl::MutexLock lock(mutex_);
  const auto found =
      std::ranges::find(recent_, name, [](const Catalogue& c) { return c.Path(""); });
  if (found == recent_.end()) {
    recent_.emplace_front(options_.storage, name);
  } else {
    recent_.splice(recent_.begin(), recent_, found);
  }
  if (recent_.size() > kMostRemembered) recent_.pop_back();
  return recent_.front();
}

}  // namespace tiepoint
