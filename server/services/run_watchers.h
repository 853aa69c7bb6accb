#ifndef TIEPOINT_SERVER_SERVICES_RUN_WATCHERS_H_
#define TIEPOINT_SERVER_SERVICES_RUN_WATCHERS_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "rpc/outbox.h"
#include "server/coordinator/run_cache.h"
#include "store/storage.h"
#include "store/watch/folder_watch.h"
#include "tiepoint/v1/reader.pb.h"

namespace tiepoint {

// The clients that want to hear of commits. One thread, from the first of them on, listens to the
// storage for all. Threads may share it.
class RunWatchers {
 public:
  using WatcherOutbox = std::shared_ptr<Outbox<v1::WatchResponse>>;

  RunWatchers(std::shared_ptr<const Storage> storage, RunCache& runs)
      : runs_(runs), folders_(std::move(storage)) {}
  // All streams must have ended.
  ~RunWatchers() { Stop(); }

  // Says that the run may have a new commit. It does not block.
  void Tell(const std::string& run);
  // Ends all streams and refuses further ones, so that a shutdown need not wait for them.
  void Stop();

  // One client's Watch stream.
  class Stream : public Listener<v1::WatchRequest> {
   public:
    Stream(WatcherOutbox outbox, RunWatchers& watchers)
        : outbox_(std::move(outbox)), watchers_(watchers) {}
    ~Stream() override;
    absl::Status Receive(v1::WatchRequest request) override;

   private:
    const WatcherOutbox outbox_;
    RunWatchers& watchers_;
    std::optional<std::string> run_;
  };

 private:
  // It gets one response for each request, so nothing piles up for a frozen client.
  struct Watcher {
    void AnswerIfDue(const WatcherOutbox& outbox);

    bool has_asked = false;
    // At first, of whatever came before its stream.
    bool has_news = true;
  };

  absl::Status Ask(const std::string& run, const WatcherOutbox& outbox);
  void Remove(const std::string& run, const WatcherOutbox& outbox);
  void Listen();

  RunCache& runs_;
  FolderWatch folders_;
  absl::Mutex mutex_;
  std::map<std::string, std::map<WatcherOutbox, Watcher>> by_run_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  // Last, so that it is joined first.
  std::jthread listener_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_SERVICES_RUN_WATCHERS_H_
