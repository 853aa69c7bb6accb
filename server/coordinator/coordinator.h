#ifndef TIEPOINT_SERVER_COORDINATOR_COORDINATOR_H_
#define TIEPOINT_SERVER_COORDINATOR_COORDINATOR_H_

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "rpc/outbox.h"
#include "server/coordinator/job.h"
#include "server/coordinator/run_cache.h"
#include "server/coordinator/writer_registry.h"
#include "server/options.h"

namespace tiepoint {

// The control plane: it sorts ranks into jobs and keeps their clocks. It has one thread for that
// and one for each job, and none for a rank. Threads may share it.
class Coordinator {
 public:
  Coordinator(const ServerOptions& options, RunCache& runs, WriterRegistry& registry);
  ~Coordinator() { Stop(); }

  // Takes no new job or call. The ranks keep trying, and so reach this coordinator's successor.
  void Drain();
  // As Drain, but it also drops the calls under way, and waits for commits that have begun.
  void Stop();

  // Whether no rank is connected or expected.
  bool Deserted() const;
  std::vector<v1::SaveProgress> Saves() const;

  // One rank's Attend stream.
  class Stream : public Listener<v1::AttendRequest> {
   public:
    Stream(std::shared_ptr<SessionOutbox> outbox, Coordinator& coordinator, bool may_save)
        : outbox_(std::move(outbox)), coordinator_(coordinator), may_save_(may_save) {}
    ~Stream() override;
    absl::Status Receive(v1::AttendRequest request) override;

   private:
    const std::shared_ptr<SessionOutbox> outbox_;
    Coordinator& coordinator_;
    const bool may_save_;
    std::shared_ptr<Job> job_;
    int rank_ = 0;
  };

  // One rank's Reduce stream.
  class ReduceStream : public Listener<v1::ReduceRequest> {
   public:
    ReduceStream(std::shared_ptr<Reduction::RankOutbox> outbox, Coordinator& coordinator,
                 bool may_save)
        : outbox_(std::move(outbox)), coordinator_(coordinator), may_save_(may_save) {}
    ~ReduceStream() override;
    absl::Status Receive(v1::ReduceRequest request) override;

   private:
    const std::shared_ptr<Reduction::RankOutbox> outbox_;
    Coordinator& coordinator_;
    const bool may_save_;
    std::shared_ptr<Job> job_;
    v1::ReduceRequest::Hello hello_;
  };

 private:
  absl::StatusOr<std::shared_ptr<Job>> Join(const v1::Join& join, bool may_save,
                                            const std::shared_ptr<SessionOutbox>& outbox);
  void KeepTime();

  const ServerOptions& options_;
  RunCache& runs_;
  WriterRegistry& registry_;
  std::atomic<int> saves_ = 0;
  mutable absl::Mutex mutex_;
  // By run, job id and whether the ranks may save, so that a reader cannot get into a saver's job.
  std::multimap<std::tuple<std::string, std::string, bool>, std::shared_ptr<Job>> jobs_
      ABSL_GUARDED_BY(mutex_);
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread clock_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_COORDINATOR_H_
