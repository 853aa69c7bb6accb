#ifndef TIEPOINT_SERVER_SERVICES_READER_LEASES_H_
#define TIEPOINT_SERVER_SERVICES_READER_LEASES_H_

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <tuple>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "rpc/outbox.h"
#include "server/coordinator/run_cache.h"
#include "store/catalogue/catalogue.h"
#include "tiepoint/v1/reader.pb.h"

namespace tiepoint {

// The leases that a server keeps for its readers. All readers of one checkpoint share one lease and
// one thread, so there may be any number of them. Threads may share it.
class ReaderLeases {
 public:
  using ReaderOutbox = std::shared_ptr<Outbox<v1::HoldResponse>>;
  // The run, id, name, after and count of a request.
  using Key = std::tuple<std::string, std::string, std::string, int64_t, int>;

  explicit ReaderLeases(RunCache& runs) : runs_(runs) {}
  // All streams must have ended. Waits until the leases are gone.
  ~ReaderLeases();

  // One reader's Hold stream.
  class Stream : public Listener<v1::HoldRequest> {
   public:
    Stream(ReaderOutbox outbox, ReaderLeases& leases)
        : outbox_(std::move(outbox)), leases_(leases) {}
    ~Stream() override;
    absl::Status Receive(v1::HoldRequest request) override;

   private:
    const ReaderOutbox outbox_;
    ReaderLeases& leases_;
    std::optional<Key> key_;
  };

 private:
  struct Shared {
    std::set<ReaderOutbox> readers;
    // The last to leave. Their streams end once the lease is gone, so that a save can then prune.
    std::set<ReaderOutbox> leaving;
    std::optional<v1::HoldResponse> taken;
    std::jthread thread;
  };

  absl::Status Add(const Key& key, const ReaderOutbox& reader);
  void Remove(const Key& key, const ReaderOutbox& reader);
  void Keep(const Key& key, const Catalogue& run);

  RunCache& runs_;
  absl::Mutex mutex_;
  std::map<Key, Shared> leases_ ABSL_GUARDED_BY(mutex_);
  // A thread cannot join itself, so the next to end does that.
  std::jthread last_ended_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_SERVICES_READER_LEASES_H_
