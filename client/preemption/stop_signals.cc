#include "client/preemption/stop_signals.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <memory>
#include <vector>

#include "absl/base/const_init.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"

namespace tiepoint {
namespace {

struct Signal {
  std::atomic<uint64_t> count;
  int users;
  struct sigaction earlier;
};

// For all but the counts and `owner`.
constinit absl::Mutex mutex(absl::kConstInit);
std::array<Signal, NSIG> signals;
std::atomic<pid_t> owner;

void Handle(int number) {
  if (getpid() == owner) {
    ++signals[number].count;
    return;
  }
  // A pool of workers, say, ends its processes with SIGTERM.
  const int error = errno;
  sigaction(number, &signals[number].earlier, nullptr);
  raise(number);
  errno = error;
}

}  // namespace

absl::StatusOr<std::unique_ptr<StopSignals>> StopSignals::Install(const std::vector<int>& numbers) {
  // After a fault, a handler that returns would meet the fault again.
  constexpr std::array kFaults = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
  std::unique_ptr<StopSignals> installed(new StopSignals);
  for (const int number : numbers) {
    const absl::MutexLock lock(mutex);
    struct sigaction action{};
    action.sa_handler = Handle;
    action.sa_flags = SA_RESTART;
    struct sigaction earlier{};
    owner = getpid();
    const bool is_fit = number > 0 && number < NSIG && std::ranges::count(kFaults, number) == 0;
    const uint64_t count = is_fit ? signals[number].count.load() : 0;
    if (!is_fit || sigaction(number, &action, &earlier) != 0)
      return absl::InvalidArgumentError(absl::StrCat("a job cannot stop on the signal ", number));
    if (earlier.sa_handler != Handle) signals[number].earlier = earlier;
    ++signals[number].users;
    installed->handled_.push_back({number, count});
  }
  return installed;
}

StopSignals::~StopSignals() {
  const absl::MutexLock lock(mutex);
  for (const auto& [number, count] : handled_) {
    struct sigaction now{};
    if (--signals[number].users == 0 && sigaction(number, nullptr, &now) == 0 &&
        now.sa_handler == Handle) {
      sigaction(number, &signals[number].earlier, nullptr);
    }
  }
}

bool StopSignals::received() const {
  return std::ranges::any_of(
      handled_, [](const Handled& one) { return signals[one.number].count != one.count_at_start; });
}

}  // namespace tiepoint
