#include "keeper/keeper.h"

#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <filesystem>
#include <functional>
#include <future>
#include <list>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/strings/numbers.h"
#include "base/parallel.h"
#include "keeper/stand_in.h"
#include "snapshot/keeper_socket.h"

namespace tiepoint {
namespace {

// A launcher may wait until all of the rank's pipes and sockets have closed.
void CloseInherited() {
  std::vector<int> numbers;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    if (int number = 0; absl::SimpleAtoi(entry.path().filename().native(), &number))
      numbers.push_back(number);
  }
  for (const int number : numbers) {
    if (number > STDERR_FILENO) close(number);
  }
}

}  // namespace

absl::StatusOr<Descriptor> OpenKeeper(const std::string& address) {
  if (address == "-") {
    CloseInherited();
    const pid_t child = fork();
    if (child < 0) return absl::ErrnoToStatus(errno, "cannot detach the keeper");
    if (child > 0) _exit(0);
  }
  YieldToTraining();
  // Other processes of the user then cannot open the snapshots through /proc.
  prctl(PR_SET_DUMPABLE, 0);
  if (address == "-") return Descriptor(STDIN_FILENO);
  return KeeperSocket::Listen(address);
}

void RunKeeper(const Descriptor& listener, bool is_detached, absl::Duration drain,
               const std::function<bool()>& is_signalled) {
  using Clock = std::chrono::steady_clock;
  constexpr int kLookMs = 50;
  constexpr size_t kMostRanks = 4096;
  // A detached keeper waits only until then for the rank that started it, which may have died.
  const Clock::time_point first_due = Clock::now() + std::chrono::seconds(10);
  std::optional<Clock::time_point> signalled;
  JobHosts hosts;
  std::list<std::future<void>> stand_ins;
  for (bool has_served = false;;) {
    if (pollfd waiting{.fd = listener.get(), .events = POLLIN}; poll(&waiting, 1, kLookMs) > 0) {
      absl::StatusOr<KeeperSocket> rank = KeeperSocket::Accept(listener);
      LOG_IF(WARNING, !rank.ok()) << rank.status().message();
      if (rank.ok() && stand_ins.size() < kMostRanks) {
        has_served = true;
        stand_ins.push_back(std::async(std::launch::async, [&hosts, socket = *std::move(rank)] {
          const absl::Status status = StandIn(socket, hosts);
          LOG_IF(WARNING, !status.ok()) << "no rescue: " << status.message();
        }));
      }
    }
    stand_ins.remove_if([](const std::future<void>& one) {
      return one.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    if (!is_detached && !signalled && is_signalled()) signalled = Clock::now();
    const bool may_end =
        is_detached ? has_served || Clock::now() > first_due : signalled.has_value();
    if (may_end && stand_ins.empty()) return;
    if (signalled && absl::FromChrono(Clock::now() - *signalled) > drain) {
      LOG(ERROR) << "ending before " << stand_ins.size() << " ranks or their rescue have";
      _exit(1);
    }
  }
}

}  // namespace tiepoint
