#ifndef TIEPOINT_SERVER_COORDINATOR_RUN_CACHE_H_
#define TIEPOINT_SERVER_COORDINATOR_RUN_CACHE_H_

#include <list>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/options.h"
#include "store/catalogue/catalogue.h"

namespace tiepoint {

// The catalogues of a server's runs. It keeps those that were used last, so that their manifests
// need not be read again. It makes no storage call. Threads may share it.
class RunCache {
 public:
  explicit RunCache(const ServerOptions& options) : options_(options) {}

  // kInvalidArgument for an unfit name.
  absl::StatusOr<Catalogue> Open(const std::string& run);

 private:
  const ServerOptions& options_;
  absl::Mutex mutex_;
  std::list<Catalogue> recent_ ABSL_GUARDED_BY(mutex_);  // the last used first
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_RUN_CACHE_H_
