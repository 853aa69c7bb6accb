#ifndef TIEPOINT_TESTS_SUPPORT_PROCESS_H_
#define TIEPOINT_TESTS_SUPPORT_PROCESS_H_

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

#include "tests/support/testing.h"

namespace tiepoint::testing {

// A child process, whose output goes to files. It does not outlive the object or this process.
class Process {
 public:
  // Each of `environment` is NAME=VALUE.
  explicit Process(const std::vector<std::string>& command,
                   const std::vector<std::string>& environment = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  // The exit code, or 128 and the signal.
  int Wait();
  // Until it has stopped itself with SIGSTOP.
  void WaitUntilStopped() const;
  void Signal(int signal) const;

  int64_t PeakResidentBytes() const;
  // Without waiting.
  bool HasEnded();
  pid_t pid() const { return pid_; }
  std::string out() const { return ReadBytes(folder_ / "out"); }
  std::string err() const { return ReadBytes(folder_ / "err"); }

 private:
  TempFolder folder_;
  pid_t pid_ = -1;
  int exit_code_ = -1;
};

// tiepointd, on a free loopback port unless the options give another.
class Daemon : public Process {
 public:
  explicit Daemon(const std::string& root, const std::vector<std::string>& options = {},
                  const std::vector<std::string>& environment = {});

  const std::string& address() const { return address_; }
  std::string Url(const std::string& path = "") const { return "grpc://" + address_ + path; }

 private:
  std::string address_;
};

}  // namespace tiepoint::testing

#endif  // TIEPOINT_TESTS_SUPPORT_PROCESS_H_
