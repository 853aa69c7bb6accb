#ifndef TIEPOINT_CLI_COMMANDS_H_
#define TIEPOINT_CLI_COMMANDS_H_

#include <string>

#include "absl/status/status.h"
#include "cli/report.h"
#include "client/options.h"

namespace tiepoint {

struct Invocation {
  std::string argument;  // a target, a checkpoint or a daemon's address
  ConnectOptions connect;
  Report& report;
};

absl::Status ListCommand(const Invocation& call);
absl::Status ShowCommand(const Invocation& call);
absl::Status VerifyCommand(const Invocation& call);
absl::Status RemoveCommand(const Invocation& call);
absl::Status PinCommand(const Invocation& call);
absl::Status UnpinCommand(const Invocation& call);
absl::Status StatusCommand(const Invocation& call);

}  // namespace tiepoint

#endif  // TIEPOINT_CLI_COMMANDS_H_
