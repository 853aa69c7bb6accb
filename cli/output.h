#ifndef TIEPOINT_CLI_OUTPUT_H_
#define TIEPOINT_CLI_OUTPUT_H_

#include <poll.h>
#include <unistd.h>

#include <array>

#include "absl/status/status.h"

namespace tiepoint {

// Fails if stdout or stderr is a pipe that nobody reads any more.
inline absl::Status CheckOutputIsOpen() {
  std::array<pollfd, 2> outputs = {{{.fd = STDOUT_FILENO}, {.fd = STDERR_FILENO}}};
  poll(outputs.data(), outputs.size(), 0);
  if (((outputs[0].revents | outputs[1].revents) & POLLERR) == 0) return absl::OkStatus();
  return absl::UnavailableError("cannot write the output: its pipe is closed");
}

}  // namespace tiepoint

#endif  // TIEPOINT_CLI_OUTPUT_H_
