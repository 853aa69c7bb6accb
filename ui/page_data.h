#ifndef TIEPOINT_UI_PAGE_DATA_H_
#define TIEPOINT_UI_PAGE_DATA_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/run/run_backend.h"
#include "json/to_json.h"
#include "ui/task.h"

namespace tiepoint::ui {

// What the page asks, and its answers, with no knowledge of HTTP. It changes no checkpoint. Long
// lists are cut short or paged, so that a large run stays quick. Threads may share it.
class PageData {
 public:
  // What a request may say. Each call reads only the fields that concern it.
  struct Query {
    std::string run;         // as the list of runs names it
    std::string checkpoint;  // its name in that run
    std::string find;        // text that a tensor's PART/NAME must contain
    int from = 0;            // the first tensor of a page
    int last = 0;            // as for HistoryOf
  };

  PageData(std::string target, ConnectOptions connect)
      : target_(std::move(target)), connect_(std::move(connect)) {}

  absl::StatusOr<Json> Runs(const Query& query);
  // Its checkpoints, rollbacks and live job.
  absl::StatusOr<Json> Run(const Query& query);
  // Its summary, files and ties, a page of its tensors, and the state of its verification.
  absl::StatusOr<Json> Contents(const Query& query);
  absl::StatusOr<Json> StartVerifying(const Query& query);
  // The state of the run's stats, as Task gives it.
  absl::StatusOr<Json> Stats(const Query& query);
  absl::StatusOr<Json> StartStats(const Query& query);

 private:
  absl::StatusOr<std::shared_ptr<RunBackend>> BackendOf(const std::string& run);
  absl::StatusOr<std::shared_ptr<const CheckpointReader>> Open(RunBackend& run,
                                                               const v1::Checkpoint& summary);
  // Adds the damage that reading it has found.
  Json BriefOf(Info info);
  void NoteDamage(const std::string& id, std::string damage);

  const std::string target_;
  const ConnectOptions connect_;
  absl::Mutex mutex_;
  // They remember the manifests that they have read.
  std::map<std::string, std::shared_ptr<RunBackend>> backends_ ABSL_GUARDED_BY(mutex_);
  // The checkpoint whose tensors were last listed. It is not held, so it may be pruned.
  std::shared_ptr<const CheckpointReader> opened_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::string> damage_by_id_ ABSL_GUARDED_BY(mutex_);
  // Last, so that their threads end first.
  Task verifying_;
  Task stats_;
};

}  // namespace tiepoint::ui

#endif  // TIEPOINT_UI_PAGE_DATA_H_
