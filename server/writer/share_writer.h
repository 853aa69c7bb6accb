#ifndef TIEPOINT_SERVER_WRITER_SHARE_WRITER_H_
#define TIEPOINT_SERVER_WRITER_SHARE_WRITER_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "rpc/outbox.h"
#include "server/options.h"
#include "server/writer/share_reporter.h"
#include "server/writer/share_windows.h"
#include "server/writer/window.h"
#include "server/writer/window_pool.h"
#include "store/storage.h"
#include "tiepoint/v1/roster.pb.h"
#include "tiepoint/v1/writer.pb.h"

namespace tiepoint {

// One writer's share of an attempt: it fetches the windows from the ranks and writes them.
//
// Each buffer of the pool has a thread that takes the next window, asks, waits, checks and writes.
// So while some windows are on their way to the disk, the ranks are filling others.
// Threads may share this class.
class ShareWriter {
 public:
  using RankOutbox = Outbox<v1::TransferResponse>;
  using Notify = ShareReporter::Notify;

  ShareWriter(const ServerOptions& options, v1::Share share, Notify notify);

  // Waits for memory. Returns once every file is written, synced and closed, or after a failure,
  // once no thread touches the files or the pool any more. Call it once.
  absl::Status Run(PoolBudget& budget);

  void Add(const v1::EnlistResponse::PlanPart& part);
  // Makes Run fail with `cause`, unless it has failed already.
  void Cancel(const absl::Status& cause);

  void Attach(const v1::Attach& attach, const std::shared_ptr<RankOutbox>& outbox);
  // An answer that is not awaited is dropped.
  void Deliver(int rank, const RankOutbox* from, v1::Answer answer);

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

  absl::StatusOr<std::unique_ptr<WindowPool>> AwaitPool(PoolBudget& budget);
  // Tells the coordinator that ranks may attach, and sets plan_ to the one that is kept or sent.
  absl::Status AwaitPlan(KeptPlan& kept);
  absl::Status WriteWindow(const WindowPool& pool, int slot);
  absl::StatusOr<const WindowPlan*> TakePlan();
  absl::Status Fill(Window& window, const WindowPlan& plan, int slot_number);
  absl::Status Store(const WindowPlan& plan, const Window& window, v1::Written& written);
  std::vector<int> AwaitedRanks() const;
  void DismissRanks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const ServerOptions& options_;
  const v1::Share share_;
  const Notify notify_;
  std::vector<OpenFile> files_;
  std::shared_ptr<const ShareWindows> plan_;
  ShareReporter reporter_;

  mutable absl::Mutex mutex_;
  v1::TransferResponse offer_ ABSL_GUARDED_BY(mutex_);
  v1::EnlistResponse::PlanPart plan_so_far_ ABSL_GUARDED_BY(mutex_);
  size_t next_window_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Slot> slots_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<int, std::shared_ptr<RankOutbox>> ranks_ ABSL_GUARDED_BY(mutex_);
  // How many windows may be filled at once. The disk completes writes in batches. If all the
  // windows that a batch frees were filled at once, they would share the cores and be ready late,
  // all together, with the disk idle meanwhile. Where bytes come over a network, or from a device
  // or a store, more at once is quicker, and the limit is lifted. A rank that has nothing to do is
  // always given a window, as its own link may be what is slow.
  int most_filling_ ABSL_GUARDED_BY(mutex_);
  std::multiset<int> filling_ ABSL_GUARDED_BY(mutex_);  // each such window's lead rank
  int64_t unfilled_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_WRITER_SHARE_WRITER_H_
