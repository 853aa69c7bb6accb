#include "tests/support/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/strip.h"

namespace tiepoint::testing {
namespace {

std::vector<std::string> Joined(std::vector<std::string> first,
                                const std::vector<std::string>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

Process::Process(const std::vector<std::string>& command,
                 const std::vector<std::string>& environment) {
  std::vector<std::string> words = Joined(Joined({"env"}, environment), command);
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  const int out = open((folder_ / "out").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  const int err = open((folder_ / "err").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  pid_ = fork();
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(out, STDOUT_FILENO);
    dup2(err, STDERR_FILENO);
    execv("/usr/bin/env", arguments.data());
    _exit(127);
  }
  CHECK_GT(pid_, 0);
  close(out);
  close(err);
}

Process::~Process() {
  Signal(SIGKILL);
  Wait();
}

int Process::Wait() {
  if (int status = 0; exit_code_ < 0 && waitpid(pid_, &status, 0) == pid_) {
    exit_code_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return exit_code_;
}

bool Process::HasEnded() {
  siginfo_t info{};
  return exit_code_ >= 0 ||
         (waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0);
}

int64_t Process::PeakResidentBytes() const {
  std::ifstream status("/proc/" + std::to_string(pid_) + "/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes << 10;
}

void Process::WaitUntilStopped() const {
  int status = 0;
  CHECK(waitpid(pid_, &status, WUNTRACED) == pid_ && WIFSTOPPED(status)) << out() << err();
}

void Process::Signal(int signal) const {
  if (exit_code_ < 0) kill(pid_, signal);
}

Daemon::Daemon(const std::string& root, const std::vector<std::string>& options,
               const std::vector<std::string>& environment)
    : Process(Joined({"server/tiepointd", "--root", root, "--listen", "127.0.0.1:0"}, options),
              environment) {
  CHECK(Eventually([&] { return out().ends_with('\n'); })) << err();
  address_ = absl::StripSuffix(absl::StripPrefix(out(), "listening on "), "\n");
}

}  // namespace tiepoint::testing
