#ifndef TIEPOINT_SERVER_COORDINATOR_H_
#define TIEPOINT_SERVER_COORDINATOR_H_

#include <map>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "rpc/outbox.h"
#include "server/job.h"
#include "server/options.h"
#include "server/writer.h"
#include "store/catalogue.h"

namespace tiepoint {

// The catalogue of a run that a client has named. kInvalidArgument for an unfit name.
absl::StatusOr<Catalogue> OpenRun(const ServerOptions& options, const std::string& run);

// The control plane: it sorts ranks into jobs and keeps their clocks. It has one thread for that
// and one for each job, and none for a rank. Threads may share it.
class Coordinator {
 public:
  Coordinator(const ServerOptions& options, Writer& writer);
  ~Coordinator() { Stop(); }

  // Fails the calls under way, and waits for commits that have begun.
  void Stop();

  // Whether no rank is connected or expected.
  bool Deserted() const;
  std::vector<v1::SaveProgress> Saves() const;

  // One rank's Attend stream.
  class Stream : public Listener<v1::AttendRequest> {
   public:
    Stream(std::shared_ptr<SessionOutbox> outbox, Coordinator& coordinator)
        : outbox_(std::move(outbox)), coordinator_(coordinator) {}
    ~Stream() override;
    absl::Status Receive(v1::AttendRequest request) override;

   private:
    const std::shared_ptr<SessionOutbox> outbox_;
    Coordinator& coordinator_;
    std::shared_ptr<Job> job_;
    int rank_ = 0;
  };

 private:
  absl::StatusOr<std::shared_ptr<Job>> Join(const v1::Join& join,
                                            const std::shared_ptr<SessionOutbox>& outbox);
  void KeepTime();

  const ServerOptions& options_;
  Writer& writer_;
  mutable absl::Mutex mutex_;
  // By run and job id. Among those with one key, only the last can be unsealed.
  std::multimap<std::pair<std::string, std::string>, std::shared_ptr<Job>> jobs_
      ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread clock_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_H_
