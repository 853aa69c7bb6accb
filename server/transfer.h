#ifndef TIEPOINT_SERVER_TRANSFER_H_
#define TIEPOINT_SERVER_TRANSFER_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "rpc/outbox.h"
#include "server/options.h"
#include "server/window.h"
#include "server/window_pool.h"
#include "store/contents.h"
#include "tiepoint/v1/writer.pb.h"

namespace tiepoint {

// The writer's side of one attempt: it fetches the windows from the ranks and writes them.
//
// Each buffer of the pool has a thread that takes the next window, asks, waits, checks and writes.
// So while some windows are on their way to the disk, the ranks are filling others.
// Threads may share this class.
class Transfer {
 public:
  using RankOutbox = Outbox<v1::TransferResponse>;

  // The pool must last until Run returns.
  Transfer(const ServerOptions& options, std::shared_ptr<const SavePlan> plan,
           std::vector<WindowPlace> places, std::string staging, const WindowPool& pool);

  // Returns once every file is written, synced and closed, or after a failure, once no thread
  // touches the files or the pool any more. The result matches the plan's files. Call it once.
  absl::StatusOr<std::vector<WrittenFile>> Run();

  // Makes Run fail with `cause`, unless it has failed already.
  void Cancel(const absl::Status& cause);

  void Attach(int rank, const std::shared_ptr<RankOutbox>& outbox);
  // An answer that is not awaited is dropped.
  void Deliver(int rank, v1::Answer answer);

  int64_t bytes_written() const { return bytes_written_; }
  std::vector<int> AwaitedRanks() const;

 private:
  // One buffer of the pool.
  struct Slot {
    int64_t window = -1;
    std::map<int, const v1::Ask*> awaited;
    std::deque<std::pair<int, v1::Answer>> answers;
  };
  struct OpenFile {
    absl::Mutex mutex;
    std::unique_ptr<WritableFile> file;
    int64_t windows_left = 0;
  };

  absl::Status WriteWindow(int64_t number, int slot);
  absl::Status Fill(Window& window, int64_t number, Slot& slot);
  absl::Status Store(const WindowPlace& place, const Window& window);
  void DismissRanks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const ServerOptions& options_;
  const std::shared_ptr<const SavePlan> plan_;
  const std::vector<WindowPlace> places_;
  const std::string staging_;
  std::byte* const pool_;
  v1::TransferResponse offer_;
  std::vector<OpenFile> files_;
  // Windows write to separate elements of these.
  std::vector<WrittenFile> written_;
  std::vector<std::vector<SegmentChecksum>> segments_;
  std::atomic<int64_t> bytes_written_ = 0;
  // The disk completes writes in batches. If all the windows that this frees were filled at once,
  // they would share the cores and be ready late, all together, with the disk idle meanwhile.
  const int most_filling_;

  mutable absl::Mutex mutex_;
  std::vector<Slot> slots_;  // their contents are guarded
  absl::flat_hash_map<int, std::shared_ptr<RankOutbox>> ranks_ ABSL_GUARDED_BY(mutex_);
  int64_t started_ ABSL_GUARDED_BY(mutex_) = 0;
  int filling_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t unfilled_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_TRANSFER_H_
