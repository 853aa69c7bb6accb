#include "wrapper/wrapper.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <sysexits.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <iostream>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/posix.h"
#include "base/random_id.h"
#include "base/text.h"
#include "snapshot/keeper_socket.h"
#include "tiepoint/v1/keeper.pb.h"
#include "wrapper/ranks.h"
#include "wrapper/reports.h"

namespace tiepoint {
namespace {

using Clock = std::chrono::steady_clock;

// `timeout`, for one, sends its signal to the process and then again to the whole group.
constexpr auto kEcho = std::chrono::milliseconds(200);

int CannotStart(std::string_view program, std::string_view cause) {
  std::cerr << absl::StrCat("tiepoint: cannot start ", Quote(program), ": ", cause, "\n");
  return 127;
}

const char* WhyNotStarted(const char* program, int error) {
  if (error != ENOENT || access(program, F_OK) != 0) return std::strerror(error);
  return std::strchr(program, '/') == nullptr
             ? "it is not on the PATH; put `python` or ./ before it"
             : "its first line names no program that exists, as when it has Windows line ends";
}

// Some schedulers signal every process of the job. torchrun would die of SIGUSR1, and kill its
// ranks 30 s after a SIGTERM. What the user has set stands.
void ProtectTorchrun() {
  setenv("PET_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1", /*replace=*/0);
  setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600", /*replace=*/0);
}

class Wrapper {
 public:
  Wrapper(pid_t command, Descriptor listener, absl::Duration rescue_after)
      : command_(command), rescue_after_(rescue_after), ranks_(std::move(listener)) {}

  int Run(const sigset_t& signals) {
    while (!status_ || ranks_.are_running() || !ranks_.keepers().have_ended()) {
      const timespec pause{.tv_nsec = 50'000'000};
      siginfo_t received{};
      const int number = sigtimedwait(&signals, &received, &pause);
      const bool has_ended = CollectChildren();
      ranks_.Update();
      if (number > 0 && number != SIGCHLD) Handle(received);
      if (has_ended) OnCommandEnded();
      if (Clock::now() > deadline_) ranks_.KillUnlessSaving();
      if (IsRescueDue()) is_cut_short_ |= ranks_.KillUnlessSaving();
    }
    if (ranks_.end() >= v1::END_STOPPED_BY_LAUNCHER) return EX_TEMPFAIL;
    if (is_cut_short_ && !ranks_.keepers().have_failed()) return EX_TEMPFAIL;
    // A loop that has been left unsaved must not pass for finished.
    return std::max(status_.value_or(0), ranks_.end() == v1::END_UNSAVED ? 1 : 0);
  }

 private:
  // Reaps the children that have exited. True if the command was among them.
  bool CollectChildren() {
    bool has_ended = false;
    int status = 0;
    for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (child != command_ || status_) continue;
      status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
      has_ended = true;
    }
    return has_ended;
  }

  // Ranks that have lost their launcher would train on, with nobody to end them.
  void OnCommandEnded() {
    if (!ranks_.are_running() || ranks_.are_ending()) return;
    ranks_.Dismiss();
    SetDeadline();
  }

  void Handle(const siginfo_t& received) {
    const int number = received.si_signo;
    if (number == SIGTERM) {
      if (!first_sigterm_) first_sigterm_ = Clock::now();
      if (Clock::now() - *first_sigterm_ > kEcho) {
        SetDeadline();
        return PassOn(number);
      }
    }
    if (std::ranges::count(kSchedulerSignals, number) > 0 && ranks_.Notify()) return;
    // The command has had the terminal's keys already.
    if (received.si_code == SI_KERNEL && number != SIGHUP && !status_) return;
    PassOn(number);
  }

  void PassOn(int number) {
    if (!status_) {
      kill(command_, number);
    } else if (number != SIGUSR1 && number != SIGUSR2) {
      ranks_.Dismiss();
      SetDeadline();
    }
  }

  bool IsRescueDue() const {
    return first_sigterm_ && ranks_.keepers().hold_snapshots() &&
           absl::FromChrono(Clock::now() - *first_sigterm_) > rescue_after_;
  }

  void SetDeadline() { deadline_ = std::min(deadline_, Clock::now() + kTimeToEnd); }

  const pid_t command_;
  const absl::Duration rescue_after_;
  WrappedRanks ranks_;
  // The command's exit status, once it has ended.
  std::optional<int> status_;
  std::optional<Clock::time_point> first_sigterm_;
  bool is_cut_short_ = false;
  // When the ranks that are left are killed, so that the keepers can begin.
  Clock::time_point deadline_ = Clock::time_point::max();
};

}  // namespace

int RunWrapped(char** command, absl::Duration rescue_after) {
  sigset_t signals;
  sigset_t earlier;
  sigemptyset(&signals);
  for (const int number : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2})
    sigaddset(&signals, number);
  sigprocmask(SIG_BLOCK, &signals, &earlier);
  // If SIGCHLD were ignored, the command would leave no status.
  std::signal(SIGCHLD, SIG_DFL);

  const std::string address = "@tiepoint-run-" + RandomId();
  absl::StatusOr<Descriptor> listener = KeeperSocket::Listen(address);
  if (!listener.ok()) return CannotStart(command[0], listener.status().message());
  setenv(kWrapperVariable, address.c_str(), /*replace=*/1);
  ProtectTorchrun();
  // Adopt orphans, so that they stay this process's descendants, and so in a job step that is
  // tracked by descent.
  prctl(PR_SET_CHILD_SUBREAPER, 1);

  const pid_t child = fork();
  if (child < 0) return CannotStart(command[0], std::strerror(errno));
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    sigprocmask(SIG_SETMASK, &earlier, nullptr);
    execvp(command[0], command);
    _exit(CannotStart(command[0], WhyNotStarted(command[0], errno)));
  }
  // A log that has closed must not end the wait for a rescue.
  std::signal(SIGPIPE, SIG_IGN);
  return Wrapper(child, *std::move(listener), rescue_after).Run(signals);
}

}  // namespace tiepoint
