#ifndef TIEPOINT_CLI_ARGUMENTS_H_
#define TIEPOINT_CLI_ARGUMENTS_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "convert/convert.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/options.h"
#include "tiepoint/client/run_client.h"

namespace tiepoint {

// Finds the run or the checkpoint that a word of the command line names.

struct Named {
  RunClient run;
  std::string name;
  std::string target;
};

// Splits TARGET/NAME.
absl::StatusOr<Named> Locate(const std::string& argument, const ConnectOptions& connect);
absl::StatusOr<Checkpoint> Open(const std::string& argument, const ConnectOptions& connect);
// A checkpoint, or whatever can be imported.
absl::StatusOr<Operand> OpenOperand(const std::string& argument, const ConnectOptions& connect);

// Whether `text` is a run that has checkpoints or has had some.
bool IsRun(const std::string& text, const ConnectOptions& connect);
bool HasCheckpoints(const std::string& text, ConnectOptions connect);
// A folder with a stray checkpoint in it, or a link to one, is not where a run is kept.
bool HasBeenSavedTo(const std::string& text, const ConnectOptions& connect);
// A mistyped folder, or a checkpoint in place of its run, should not look like an empty run.
absl::Status CheckIsRun(const std::string& folder);

}  // namespace tiepoint

#endif  // TIEPOINT_CLI_ARGUMENTS_H_
