#include "client/preemption/stop_signals.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <iterator>
#include <memory>
#include <optional>
#include <vector>

#include "absl/base/const_init.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/status_macros.h"
#include "wrapper/reports.h"

namespace tiepoint {
namespace {

struct Signal {
  std::atomic<uint64_t> count;
  std::atomic<pid_t> last_sender;
  int users;
  struct sigaction earlier;
};

// Guards all of this file's state that is not atomic.
constinit absl::Mutex mutex(absl::kConstInit);
std::array<Signal, NSIG> signals;
std::atomic<pid_t> owner;

absl::Status Unfit(int number) {
  return absl::InvalidArgumentError(absl::StrCat("a job cannot stop on the signal ", number));
}

void Handle(int number, siginfo_t* info, void* context) {
  if (getpid() == owner) {
    signals[number].last_sender = info->si_pid;
    ++signals[number].count;
    return;
  }
  const int error = errno;
  // A forked child must still heed its own family: a pool ends its workers with SIGTERM, say.
  const pid_t sender = info->si_pid;
  if (sender == owner || sender == getppid() || sender == getpid() || kill(owner, 0) != 0) {
    const struct sigaction& earlier = signals[number].earlier;
    if ((earlier.sa_flags & SA_SIGINFO) != 0 && earlier.sa_handler != SIG_DFL &&
        earlier.sa_handler != SIG_IGN) {
      // Pass `info` on, as PyTorch's handler looks at who sent the signal.
      earlier.sa_sigaction(number, info, context);
    } else {
      sigaction(number, &earlier, nullptr);
      raise(number);
    }
  }
  errno = error;
}

auto HandlerOf(int number) {
  struct sigaction now{};
  sigaction(number, nullptr, &now);
  return now.sa_sigaction;
}

absl::Status TakeOver(int number) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  struct sigaction action{};
  action.sa_sigaction = Handle;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  struct sigaction earlier{};
  if (sigaction(number, &action, &earlier) != 0) return Unfit(number);
  if (earlier.sa_sigaction != Handle) signals[number].earlier = earlier;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<StopSignals>> StopSignals::Install(std::vector<int> numbers) {
  // After a fault, a handler that returns would meet the fault again.
  constexpr std::array kFaults = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
  if (!numbers.empty() && HasWrapper()) {
    // Null is SIG_DFL.
    std::ranges::copy_if(kSchedulerSignals, std::back_inserter(numbers), [](int number) {
      return HandlerOf(number) == nullptr || HandlerOf(number) == Handle;
    });
  }
  std::unique_ptr<StopSignals> installed(new StopSignals);
  for (const int number : numbers) {
    if (number <= 0 || number >= NSIG || std::ranges::count(kFaults, number) > 0)
      return Unfit(number);
    const absl::MutexLock lock(mutex);
    owner = getpid();
    const uint64_t count = signals[number].count;
    TP_RETURN_IF_ERROR(TakeOver(number));
    ++signals[number].users;
    installed->handled_.push_back({number, count});
  }
  return installed;
}

absl::Status StopSignals::Outlive(pid_t rank, std::vector<int> numbers) {
  numbers.insert(numbers.end(), kSchedulerSignals.begin(), kSchedulerSignals.end());
  const absl::MutexLock lock(mutex);
  owner = rank;
  for (const int number : numbers) TP_RETURN_IF_ERROR(TakeOver(number));
  return absl::OkStatus();
}

StopSignals::~StopSignals() {
  const absl::MutexLock lock(mutex);
  for (const auto& [number, count] : handled_) {
    if (--signals[number].users == 0 && HandlerOf(number) == Handle)
      sigaction(number, &signals[number].earlier, nullptr);
  }
}

bool StopSignals::received(std::optional<pid_t> sender) const {
  return std::ranges::any_of(handled_, [&](const Handled& one) {
    const Signal& signal = signals[one.number];
    return signal.count != one.count_at_start && (!sender || signal.last_sender == *sender);
  });
}

}  // namespace tiepoint
