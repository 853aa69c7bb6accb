// tiepoint: looks at checkpoints and looks after them.

#include <CLI/CLI.hpp>
#include <array>
#include <iostream>
#include <string>

#include "absl/log/initialize.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "cli/commands.h"
#include "cli/report.h"

namespace {

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

struct Command {
  const char* name;
  const char* argument;
  const char* summary;
  absl::Status (*run)(const tiepoint::Invocation&);
};

constexpr auto kCommands = std::to_array<Command>({
    {"ls", "TARGET", "List a run's checkpoints, or those of all a daemon's runs",
     tiepoint::ListCommand},
    {"show", "CHECKPOINT", "Show tensors, tie groups and files", tiepoint::ShowCommand},
    {"verify", "CHECKPOINT", "Read every byte, and name what is damaged", tiepoint::VerifyCommand},
    {"rm", "CHECKPOINT", "Delete a checkpoint", tiepoint::RemoveCommand},
    {"pin", "CHECKPOINT", "Keep it from being pruned, deleted or overwritten",
     tiepoint::PinCommand},
    {"unpin", "CHECKPOINT", "Undo pin", tiepoint::UnpinCommand},
    {"status", "DAEMON", "Show the saves under way, and the ranks that they wait for",
     tiepoint::StatusCommand},
});

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): CLI11 throws only for a wrongly defined option.
int main(int argc, char** argv) {
  absl::InitializeLog();
  CLI::App app("Looks at Tiepoint checkpoints and looks after them.", "tiepoint");
  app.footer(
      "A TARGET is a folder, s3://BUCKET/PREFIX or DAEMON/RUN. A DAEMON is grpc[s]://HOST:PORT.\n"
      "A CHECKPOINT is TARGET/NAME, where NAME may be `latest`.\n"
      "TIEPOINT_TOKEN carries the access token.");
  app.require_subcommand(1)->fallthrough();
  bool json = false;
  double timeout = 60;
  std::string argument;
  app.add_flag("--json", json, "Print JSON instead of tables");
  app.add_option("--timeout", timeout, "How long to wait for a daemon")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.001, 1e9).description(""))
      ->capture_default_str();
  for (const Command& command : kCommands) {
    app.add_subcommand(command.name, command.summary)
        ->add_option(command.argument, argument)
        ->required()
        ->type_name("");
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }

  const auto report =
      json ? tiepoint::MakeJsonReport(std::cout) : tiepoint::MakeTextReport(std::cout);
  absl::Status status;
  for (const Command& command : kCommands) {
    if (!app.got_subcommand(command.name)) continue;
    status = command.run({argument, {.timeout = absl::Seconds(timeout)}, *report});
  }
  if (!std::cout.flush()) status.Update(absl::UnavailableError("cannot write the output"));
  if (status.ok()) return 0;
  report->Failed(status);
  std::cerr << "tiepoint: " << status.message() << '\n';
  return absl::IsInvalidArgument(status) ? kWrongUsage : kFailure;
}
