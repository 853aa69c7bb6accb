#ifndef TIEPOINT_SERVER_COORDINATOR_WRITE_SCHEDULER_H_
#define TIEPOINT_SERVER_COORDINATOR_WRITE_SCHEDULER_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/warnings.h"
#include "server/coordinator/write_plan.h"
#include "server/coordinator/writer_registry.h"
#include "server/options.h"
#include "store/catalogue/commit.h"
#include "store/format/contents.h"
#include "tiepoint/v1/roster.pb.h"

namespace tiepoint {

// The coordinator's side of streaming one attempt: it gives each writer the plan of its share,
// unless that has kept it, and gathers the checksums. Threads may share it.
class WriteScheduler {
 public:
  // `writers` match the plan's shares. All arguments must last until Run returns. `timeout` is the
  // call's.
  WriteScheduler(const ServerOptions& options, WriterRegistry& registry,
                 const WriterRegistry::Writers& writers, const WritePlan& write_plan,
                 absl::Duration timeout);

  // Calls `on_ready` when ranks may attach, and `on_loss` as soon as a writer is lost. Returns once
  // every writer has synced and closed the files, or after a failure, once they have let go of them
  // or been given up. The result matches the plan's files. Call it once.
  absl::StatusOr<std::vector<WrittenFile>> Run(const Attempt& attempt, const std::string& job,
                                               const std::function<void()>& on_ready,
                                               const std::function<void()>& on_loss);

  // Call it before Run. `sink` is told of each request that a writer repeats.
  void LogRetriesTo(EventSink sink) { log_ = std::move(sink); }
  // Makes Run fail with `cause`, unless it has failed already.
  void Cancel(const absl::Status& cause);

  // After Run: it failed because a writer was lost, and might work on the others.
  bool lost_a_writer() const { return lost_a_writer_; }
  int64_t bytes_written() const { return bytes_written_; }
  std::vector<int> AwaitedRanks() const;
  // Why the store is holding a writer up, if it is.
  absl::Status storage_fault() const;

 private:
  struct News {
    int writer = 0;
    std::optional<v1::EnlistRequest> note;  // nothing if it has been lost
  };
  // What is known of one writer.
  struct Progress {
    WindowTally written;
    bool ready = false;
    bool ended = false;
  };

  void Post(const WriterHandle* from, v1::EnlistRequest* note);
  void Send(int writer, v1::EnlistResponse order) const;
  void SendShare(int writer, const Attempt& attempt, const std::string& job);
  void SendPlan(int writer) const;
  absl::Status Gather(const std::function<void()>& on_ready);
  absl::Status Take(const News& news);
  absl::Status Record(int writer, const v1::Written& written);
  absl::Status Blame(int writer, const v1::EnlistRequest::Garbled& garbled) const;
  void WindDown();

  const ServerOptions& options_;
  WriterRegistry& registry_;
  const WriterRegistry::Writers& writers_;
  const WritePlan& write_plan_;
  const absl::Duration report_interval_;
  absl::flat_hash_map<const WriterHandle*, int> numbers_;  // in writers_
  EventSink log_;
  std::string attempt_;
  std::vector<Progress> progress_;
  std::vector<WrittenFile> files_;
  int ready_ = 0;
  int ended_ = 0;
  bool lost_a_writer_ = false;
  std::atomic<int64_t> bytes_written_ = 0;

  mutable absl::Mutex mutex_;
  std::deque<News> news_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::vector<int>> awaited_ ABSL_GUARDED_BY(mutex_);  // by writer
  absl::Status storage_fault_ ABSL_GUARDED_BY(mutex_);
  absl::Status cancelled_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_WRITE_SCHEDULER_H_
