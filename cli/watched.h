#ifndef TIEPOINT_CLI_WATCHED_H_
#define TIEPOINT_CLI_WATCHED_H_

#include <atomic>
#include <csignal>
#include <cstdint>

#include "absl/status/status.h"
#include "cli/output.h"
#include "cli/progress.h"

namespace tiepoint {

// Library threads receive signals too.
inline std::atomic<bool> is_interrupted = false;

// Runs `work` under a progress bar. A first Ctrl-C or SIGTERM lets it clear up after itself.
template <typename Work>
auto Watched(Work work) {
  struct sigaction action{};
  action.sa_handler = [](int) { is_interrupted = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    // Under nohup it stays ignored.
    if (struct sigaction before{}; sigaction(number, &action, &before) == 0 && number == SIGHUP &&
                                   before.sa_handler == SIG_IGN)
      sigaction(number, &before, nullptr);
  }
  ProgressBar bar;
  return work([&](int64_t done, int64_t total) {
    bar.Draw(done, total);
    return is_interrupted ? absl::CancelledError("interrupted") : CheckOutputIsOpen();
  });
}

}  // namespace tiepoint

#endif  // TIEPOINT_CLI_WATCHED_H_
