#include "wrapper/ranks.h"

#include <poll.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/posix.h"
#include "snapshot/keeper_socket.h"
#include "tiepoint/v1/keeper.pb.h"
#include "wrapper/processes.h"

namespace tiepoint {

void WrappedRanks::Update() {
  // Look for deaths before reading reports, so that no rank's last report is missed.
  std::vector<pid_t> dead;
  for (auto& [pid, rank] : ranks_) {
    if (!IsRunning(pid)) {
      dead.push_back(pid);
    } else if (rank.stopped && !rank.is_saving && Clock::now() > *rank.stopped + kTimeToEnd) {
      Kill(pid, rank, "it has not exited within 30 s of its stop");
    }
  }
  for (pollfd waiting{.fd = listener_.get(), .events = POLLIN}; poll(&waiting, 1, 0) > 0;) {
    const absl::StatusOr<KeeperSocket> reporter = KeeperSocket::Accept(listener_);
    if (!reporter.ok()) break;
    TakeReport(*reporter);
  }
  for (const pid_t pid : dead) ranks_.erase(pid);
  keepers_.Update([this](pid_t pid) { return ranks_.contains(pid); });
}

void WrappedRanks::TakeReport(const KeeperSocket& reporter) {
  std::vector<Descriptor> descriptors;
  const auto received = reporter.Receive(absl::Seconds(10), &descriptors);
  // The id is 0 for a process that this one cannot see, and so cannot signal.
  const pid_t pid = reporter.peer();
  if (!received.ok() || !received->has_value() || pid <= 0) return;
  const v1::KeeperMessage& report = **received;
  Rank& rank = ranks_[pid];
  if (report.has_opened()) {
    rank.notices.insert(report.opened().notice());
    if (is_notified_) kill(pid, report.opened().notice());
    if (end_ == v1::END_STOPPED_BY_LAUNCHER) end_ = v1::END_UNSPECIFIED;
  } else if (report.has_keeper() && descriptors.size() == 1) {
    keepers_.Add(pid, KeeperSocket(std::move(descriptors[0])));
  } else if (report.has_snapshots()) {
    keepers_.NoteSnapshots(pid);
  } else if (report.has_stopping()) {
    rank.is_saving = true;
  } else if (report.has_closed()) {
    NoteClosed(pid, rank, report.closed());
  }
  if (rank.notices.empty() && !rank.stopped) ranks_.erase(pid);
}

void WrappedRanks::NoteClosed(pid_t pid, Rank& rank, const v1::KeeperMessage::Presence& closed) {
  v1::End end = closed.end();
  // After a notice, the launcher has only passed on a signal that was sent to all processes.
  if (end == v1::END_STOPPED_BY_LAUNCHER && is_notified_) end = v1::END_STOPPED;
  end_ = std::max(end_, end);
  if (end == v1::END_STOPPED) rank.stopped = Clock::now();
  rank.notices.extract(closed.notice());
  if (!rank.notices.empty()) return;
  rank.is_saving = false;
  keepers_.NoteClosed(pid);
  if (rank.stopped) KillLaunchersOf(pid);
}

void WrappedRanks::KillLaunchersOf(pid_t rank) const {
  for (const pid_t launcher : LaunchersOf(rank)) {
    // Spare a launcher that is a rank itself, as Lightning's rank 0 is.
    if (!ranks_.contains(launcher)) kill(launcher, SIGKILL);
  }
}

void WrappedRanks::Kill(pid_t pid, Rank& rank, std::string_view reason) const {
  if (std::exchange(rank.is_killed, true)) return;
  std::cerr << absl::StrCat("tiepoint: killing process ", pid, ", as ", reason, "\n");
  KillLaunchersOf(pid);
  kill(pid, SIGKILL);
}

bool WrappedRanks::Notify() {
  bool is_taken = false;
  for (const auto& [pid, rank] : ranks_) {
    if (rank.notice() != 0) is_taken |= kill(pid, rank.notice()) == 0;
  }
  if (is_taken && !std::exchange(is_notified_, true))
    std::cerr << "tiepoint: the ranks have been told to save and stop\n";
  return is_taken;
}

void WrappedRanks::Dismiss() {
  is_notified_ = true;
  for (const auto& [pid, rank] : ranks_) kill(pid, rank.notice() != 0 ? rank.notice() : SIGTERM);
}

bool WrappedRanks::KillUnlessSaving() {
  if (std::ranges::any_of(ranks_, [](const auto& entry) { return entry.second.is_saving; }))
    return false;
  for (auto& [pid, rank] : ranks_) Kill(pid, rank, "it has not begun to save in time");
  return are_running();
}

}  // namespace tiepoint
