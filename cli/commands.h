#ifndef TIEPOINT_CLI_COMMANDS_H_
#define TIEPOINT_CLI_COMMANDS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "cli/report.h"
#include "convert/convert.h"
#include "tiepoint/client/options.h"
#include "ui/page_server.h"

namespace tiepoint {

struct Invocation {
  std::string argument;  // a target, a checkpoint, a daemon's address or what is imported
  std::string second;    // of cp, import, export, diff and average
  ConnectOptions connect;
  Report* report = nullptr;
  bool json = false;

  std::optional<FolderFormat> format;
  SaveOptions save;
  ExportOptions exported;
  Selection selection;
  // Of cp.
  bool follow = false;
  v1::Retention retention;
  // Of average: the checkpoints, or one run.
  std::vector<std::string> sources;
  // Of average and stats: how many of a run's checkpoints to take, or 0.
  int last = 0;
  ui::PageOptions page;
};

absl::Status ListCommand(const Invocation& call);
absl::Status RunsCommand(const Invocation& call);
absl::Status ShowCommand(const Invocation& call);
absl::Status VerifyCommand(const Invocation& call);
absl::Status RemoveCommand(const Invocation& call);
absl::Status RollbackCommand(const Invocation& call);
absl::Status PinCommand(const Invocation& call);
absl::Status UnpinCommand(const Invocation& call);
absl::Status StatusCommand(const Invocation& call);
absl::Status PathCommand(const Invocation& call);
absl::Status CopyCommand(const Invocation& call);
absl::Status AmendCommand(const Invocation& call);
absl::Status ImportCommand(const Invocation& call);
absl::Status ExportCommand(const Invocation& call);
// Fails without a message if the two differ.
absl::Status DiffCommand(const Invocation& call);

// In after_training.cc.
absl::Status AverageCommand(const Invocation& call);
absl::Status StripCommand(const Invocation& call);
absl::Status StatsCommand(const Invocation& call);
// Until it is interrupted, which is no failure.
absl::Status PageCommand(const Invocation& call);

}  // namespace tiepoint

#endif  // TIEPOINT_CLI_COMMANDS_H_
