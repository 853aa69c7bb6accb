#ifndef TIEPOINT_SERVER_COORDINATOR_WRITER_REGISTRY_H_
#define TIEPOINT_SERVER_COORDINATOR_WRITER_REGISTRY_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "rpc/outbox.h"
#include "server/options.h"
#include "server/writer/writer.h"
#include "store/storage.h"
#include "tiepoint/v1/roster.pb.h"

namespace tiepoint {

// A writer, as its coordinator sees it.
struct WriterHandle {
  // As in Assignment.writers. Empty for the coordinator's own.
  std::string address;
  std::string host;
  // Does not block.
  std::function<void(v1::EnlistResponse)> send;
};

// The writers of a coordinator. It passes what they say on to the attempts that it concerns.
// Threads may share it.
class WriterRegistry {
 public:
  using Writers = std::vector<std::shared_ptr<const WriterHandle>>;
  // Is given each note about one attempt, or null for a writer that has been lost. It must not
  // block.
  using Subscriber = std::function<void(const WriterHandle*, v1::EnlistRequest*)>;

  WriterRegistry(const ServerOptions& options, Writer& own);

  // The coordinator's own first, and then in the order in which they came.
  Writers Present() const;

  // How long each of that many writers may have nothing to say before it sends a sign of life.
  static absl::Duration BeatAmong(size_t writers);
  // How long a writer may be silent. Two beats always fit into that, so it grows with the longest
  // beat that any writer has been told.
  absl::Duration Grace() const;

  // Also tells the subscriber of those `writers` that have been lost already.
  void Subscribe(const std::string& attempt, const Writers& writers, Subscriber subscriber);
  void Unsubscribe(const std::string& attempt);

  // Lets the writers free a job's buffers.
  void Forget(const std::string& job) const;

  // Gives up the writers that have fallen silent.
  void Tick(absl::Duration elapsed);
  // Gives up all writers in other processes, including those that enlist later.
  void Stop();

  // One writer's Enlist stream.
  class Stream : public Listener<v1::EnlistRequest> {
   public:
    // `peer` is what gRPC calls the other end.
    Stream(std::shared_ptr<Outbox<v1::EnlistResponse>> outbox, WriterRegistry& registry,
           std::string peer)
        : outbox_(std::move(outbox)), registry_(registry), peer_(std::move(peer)) {}
    ~Stream() override;
    absl::Status Receive(v1::EnlistRequest request) override;

   private:
    absl::Status Greet(const v1::EnlistRequest::Hello& hello);
    // On a thread of its own, as it waits for the storage.
    absl::Status Examine();
    absl::Status Admit();

    const std::shared_ptr<Outbox<v1::EnlistResponse>> outbox_;
    WriterRegistry& registry_;
    const std::string peer_;
    std::shared_ptr<WriterHandle> writer_;
    absl::Mutex mutex_;
    bool proved_ ABSL_GUARDED_BY(mutex_) = false;
    bool ended_ ABSL_GUARDED_BY(mutex_) = false;
    std::thread examiner_;
  };

 private:
  struct Member {
    std::shared_ptr<const WriterHandle> writer;
    std::shared_ptr<Outbox<v1::EnlistResponse>> outbox;  // null for the coordinator's own
    int64_t arrival = 0;
    absl::Duration silent;
  };

  // The path of a file that only a process with the same store can see.
  absl::StatusOr<std::string> Probe();
  void Route(const WriterHandle* from, v1::EnlistRequest note);
  void Lose(const WriterHandle* writer);
  void LoseIf(const std::function<bool(const Member&)>& lost) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const ServerOptions& options_;
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<const WriterHandle*, Member> members_ ABSL_GUARDED_BY(mutex_);
  int64_t arrivals_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Duration grace_ ABSL_GUARDED_BY(mutex_) = options_.writer_grace;
  std::map<std::string, Subscriber> subscribers_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Mutex probe_mutex_;
  std::string probe_path_ ABSL_GUARDED_BY(probe_mutex_);
  std::unique_ptr<Lease> probe_ ABSL_GUARDED_BY(probe_mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_WRITER_REGISTRY_H_
