#ifndef TIEPOINT_SERVER_WRITER_WINDOW_POOL_H_
#define TIEPOINT_SERVER_WRITER_WINDOW_POOL_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "rpc/shared_memory.h"
#include "server/options.h"
#include "server/writer/share_windows.h"

namespace tiepoint {

class PoolBudget;

struct KeptPlan {
  std::string id;
  std::shared_ptr<const ShareWindows> windows;
};

// One job's window buffers. Destroying it returns them to the budget.
class WindowPool {
 public:
  WindowPool(const WindowPool&) = delete;
  WindowPool& operator=(const WindowPool&) = delete;
  ~WindowPool();

  int windows() const { return windows_; }
  const SharedMemory& memory() const { return *memory_; }
  // The plan of this writer's share in the job's last save.
  KeptPlan& kept_plan() { return kept_plan_; }

 private:
  friend class PoolBudget;
  WindowPool(PoolBudget& budget, int windows) : budget_(budget), windows_(windows) {}

  PoolBudget& budget_;
  const int windows_;
  std::unique_ptr<SharedMemory> memory_;
  KeptPlan kept_plan_;
};

// Shares the memory budget out among jobs. A pool is never passed from one job to another, as the
// first one's ranks can still write to it. Threads may share this; it must outlive its pools.
class PoolBudget {
 public:
  // Stands for a job.
  using Owner = const std::string&;

  PoolBudget(const ServerOptions& options, std::unique_ptr<FdServer> fd_server);

  // A window counts twice, since its bytes may be in gRPC's buffers as well.
  static int64_t CostOfWindow(const ServerOptions& options) { return 2 * options.window_size; }

  // A pool with up to `wanted` windows, or null if there is no room now. It takes at most half of
  // what is free, and leaves a window for each of N saves, where N is half the budget's windows. So
  // fewer than N stuck jobs hold up no other job.
  absl::StatusOr<std::unique_ptr<WindowPool>> TryTake(Owner owner, int64_t wanted);

  // Keeps a pool for the owner's next save, since fresh shared memory is slow, unless another job
  // needs the room first. Only for a pool into which no rank may still be copying.
  void Keep(Owner owner, std::unique_ptr<WindowPool> pool);
  void Forget(Owner owner);
  void ForgetAll();

 private:
  friend class WindowPool;

  int64_t Allowance(int64_t free_windows, int64_t other_pools) const;

  const int64_t window_size_;
  const int windows_per_save_;
  const std::unique_ptr<FdServer> fd_server_;
  const int64_t sure_saves_;
  std::atomic<int64_t> pools_ = 0;
  std::atomic<int64_t> free_windows_;  // lowered only under mutex_
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::unique_ptr<WindowPool>> kept_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_WRITER_WINDOW_POOL_H_
