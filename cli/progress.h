#ifndef TIEPOINT_CLI_PROGRESS_H_
#define TIEPOINT_CLI_PROGRESS_H_

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <string>

#include "base/text.h"

namespace tiepoint {

// A bar on stderr if that is a terminal. It is wiped when the object goes.
class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() {
    if (!shown_.empty()) std::cerr << kWipe;
  }

  void Draw(int64_t done, int64_t total) {
    if (!is_on_terminal_) return;
    constexpr int64_t kWidth = 30;
    done = std::min(done, total);
    const int64_t filled = total > 0 ? done * kWidth / total : 0;
    Show("[" + std::string(filled, '#') + std::string(kWidth - filled, ' ') + "] " +
         FormatBytes(done) + " of " + FormatBytes(total));
  }

  void Show(const std::string& line) {
    if (is_on_terminal_ && line != shown_) std::cerr << kWipe + (shown_ = line);
  }

 private:
  static constexpr const char* kWipe = "\r\033[K";

  const bool is_on_terminal_ = isatty(STDERR_FILENO) == 1;
  std::string shown_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLI_PROGRESS_H_
