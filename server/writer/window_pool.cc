#include "server/writer/window_pool.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>

#include "base/status_macros.h"

namespace tiepoint {
namespace {

int WindowsPerSave(const ServerOptions& options) {
  if (options.windows_per_save > 0) return options.windows_per_save;
  // Just under half of the budget, which is 14 windows by default.
  const int64_t windows = options.memory / PoolBudget::CostOfWindow(options) * 7 / 16;
  return static_cast<int>(std::clamp<int64_t>(windows, 14, 256));
}

}  // namespace

WindowPool::~WindowPool() {
  memory_.reset();
  budget_.free_windows_ += windows_;
  --budget_.pools_;
}

PoolBudget::PoolBudget(const ServerOptions& options, std::unique_ptr<FdServer> fd_server)
    : window_size_(options.window_size),
      windows_per_save_(WindowsPerSave(options)),
      fd_server_(std::move(fd_server)),
      sure_saves_(options.memory / CostOfWindow(options) / 2),
      free_windows_(options.memory / CostOfWindow(options)) {}

int64_t PoolBudget::Allowance(int64_t free_windows, int64_t other_pools) const {
  return std::min(free_windows / 2, free_windows - (sure_saves_ - other_pools - 1));
}

absl::StatusOr<std::unique_ptr<WindowPool>> PoolBudget::TryTake(Owner owner, int64_t wanted) {
  wanted = std::min<int64_t>(wanted, windows_per_save_);
  const absl::MutexLock lock(mutex_);
  // Kept pools count as free, since they give way to any save that needs their room.
  int64_t idle = free_windows_;
  for (const auto& [job, pool] : kept_) idle += pool->windows();
  if (idle == 0) return nullptr;
  const int64_t allowed = std::max<int64_t>(Allowance(idle, pools_ - std::ssize(kept_)), 1);
  const int windows = static_cast<int>(std::min(allowed, wanted));
  if (auto own = kept_.extract(owner); !own.empty()) {
    const int kept = own.mapped()->windows();
    if (kept >= windows && kept <= allowed) return std::move(own.mapped());
  }
  while (free_windows_ < windows) kept_.erase(kept_.begin());
  free_windows_ -= windows;
  ++pools_;
  std::unique_ptr<WindowPool> pool(new WindowPool(*this, windows));
  TP_ASSIGN_OR_RETURN(pool->memory_, SharedMemory::Create(*fd_server_, windows * window_size_));
  return pool;
}

void PoolBudget::Keep(Owner owner, std::unique_ptr<WindowPool> pool) {
  const absl::MutexLock lock(mutex_);
  kept_[owner] = std::move(pool);
}

void PoolBudget::Forget(Owner owner) {
  const absl::MutexLock lock(mutex_);
  kept_.erase(owner);
}

void PoolBudget::ForgetAll() {
  const absl::MutexLock lock(mutex_);
  kept_.clear();
}

}  // namespace tiepoint
