#include "cli/commands.h"

#include <atomic>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <iostream>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "client/run/daemon.h"
#include "client/run/target.h"
#include "client/run_client.h"
#include "store/names.h"
#include "store/open_storage.h"
#include "store/storage.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;

struct Named {
  RunClient run;
  std::string name;
  std::string target;
};

// Splits TARGET/NAME.
absl::StatusOr<Named> Locate(const std::string& argument, const ConnectOptions& connect) {
  std::string text = argument;
  while (text.size() > 1 && text.ends_with('/')) text.pop_back();
  if (const fs::path last = fs::path(text).filename();
      !absl::StrContains(text, "://") && (last == "." || last == "..")) {
    std::error_code ignored;
    text = fs::canonical(text, ignored);
  }
  const size_t slash = text.rfind('/');
  const std::string target = slash == std::string::npos ? "." : text.substr(0, slash + 1);
  const absl::StatusOr<Target> parsed = Target::Parse(target);
  if (target.ends_with("://") || (parsed.ok() && parsed->run.empty())) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quote(argument), " names no checkpoint; write grpc://HOST:PORT/RUN/NAME"));
  }
  TP_ASSIGN_OR_RETURN(RunClient run, RunClient::Connect(target, connect));
  return Named{std::move(run), text.substr(slash + 1), target};
}

absl::Status Change(const Invocation& call,
                    absl::Status (RunClient::*method)(std::string_view) const,
                    const std::string& deed) {
  TP_ASSIGN_OR_RETURN(Named checkpoint, Locate(call.argument, call.connect));
  // Resolved here, so that the output says which one it was.
  if (checkpoint.name == kLatest) {
    TP_ASSIGN_OR_RETURN(const std::optional<Info> latest, checkpoint.run.Latest());
    if (latest) checkpoint.name = latest->name;
  }
  TP_RETURN_IF_ERROR((checkpoint.run.*method)(checkpoint.name));
  call.report->Done(deed, checkpoint.name);
  return absl::OkStatus();
}

// A mistyped folder, or a checkpoint in place of its run, should not look like an empty run.
absl::Status CheckIsRun(const std::string& folder) {
  std::error_code ignored;
  if (!fs::exists(folder, ignored)) {
    return absl::NotFoundError(absl::StrCat("there is no folder ", Quote(folder)));
  }
  if (fs::exists(fs::path(folder) / kManifestFile, ignored) &&
      !fs::exists(fs::path(folder) / kClaimFolder, ignored)) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quote(folder), " is a checkpoint, not a run; use `show`, or list the folder above it"));
  }
  return absl::OkStatus();
}

absl::StatusOr<Checkpoint> Open(const std::string& argument, const ConnectOptions& connect) {
  TP_ASSIGN_OR_RETURN(const Named named, Locate(argument, connect));
  return named.run.Open(named.name);
}

// A checkpoint, or whatever can be imported.
absl::StatusOr<Operand> OpenOperand(const std::string& argument, const Invocation& call) {
  const std::string path = ExpandHome(argument);
  std::error_code ignored;
  const auto has = [&](std::string_view file) {
    return fs::exists(fs::path(path) / file, ignored);
  };
  if (fs::exists(path, ignored) && !has(kManifestFile) && !has(kTableFile)) {
    return ModelFolder::Open(path);
  }
  return Open(argument, call.connect);
}

// Library threads receive signals too.
std::atomic<bool> is_interrupted = false;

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

}  // namespace

absl::Status ListCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Target target, Target::Parse(call.argument));
  std::vector<Listing> listings;
  const auto add = [&](const std::string& text,
                       const std::optional<std::string>& run) -> absl::Status {
    TP_ASSIGN_OR_RETURN(const RunClient client, RunClient::Connect(text, call.connect));
    TP_ASSIGN_OR_RETURN(std::vector<Info> infos, client.List());
    for (Info& info : infos) {
      if (!info.damage.empty())
        std::cerr << "tiepoint: " << Quote(info.path) << ": " << info.damage << '\n';
      listings.push_back({run, std::move(info)});
    }
    return absl::OkStatus();
  };
  if (target.daemon && target.run.empty()) {
    TP_ASSIGN_OR_RETURN(const auto runs, ListDaemonRuns(*target.daemon, call.connect));
    for (const std::string& run : runs) {
      TP_RETURN_IF_ERROR(add(JoinPath(call.argument, run), run));
    }
  } else {
    if (!absl::StrContains(call.argument, "://"))
      TP_RETURN_IF_ERROR(CheckIsRun(ExpandHome(target.run)));
    TP_RETURN_IF_ERROR(add(call.argument, std::nullopt));
  }
  call.report->List(listings);
  return absl::OkStatus();
}

absl::Status ShowCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Open(call.argument, call.connect));
  call.report->Show(checkpoint);
  return absl::OkStatus();
}

absl::Status VerifyCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Named named, Locate(call.argument, call.connect));
  {
    ProgressBar bar;
    TP_RETURN_IF_ERROR(named.run.Verify(named.name, {}, std::bind_front(&ProgressBar::Draw, &bar)));
  }
  call.report->Done("verified", named.name);
  return absl::OkStatus();
}

absl::Status RemoveCommand(const Invocation& call) {
  return Change(call, &RunClient::Delete, "deleted");
}

absl::Status PinCommand(const Invocation& call) { return Change(call, &RunClient::Pin, "pinned"); }

absl::Status UnpinCommand(const Invocation& call) {
  return Change(call, &RunClient::Unpin, "unpinned");
}

absl::Status StatusCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Target target, Target::Parse(call.argument));
  if (!target.daemon) {
    return absl::InvalidArgumentError("status needs a daemon's address, as grpc://HOST:PORT");
  }
  TP_ASSIGN_OR_RETURN(auto saves, ListDaemonSaves(*target.daemon, call.connect));
  if (!target.run.empty())
    std::erase_if(saves, [&](const auto& save) { return save.run() != target.run; });
  call.report->Saves(saves);
  return absl::OkStatus();
}

absl::Status ImportCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Named named, Locate(call.second, call.connect));
  TP_ASSIGN_OR_RETURN(const ModelFolder source,
                      ModelFolder::Open(ExpandHome(call.argument), call.format));
  TP_ASSIGN_OR_RETURN(const Info info, Watched([&](const Progress& progress) {
                        return Import(source, named.target, named.name, call.connect, call.save,
                                      progress);
                      }));
  for (const std::string& line : source.others.left_out) std::cerr << "tiepoint: " << line << '\n';
  call.report->Done("imported", info.name);
  return absl::OkStatus();
}

absl::Status ExportCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Open(call.argument, call.connect));
  ExportOptions options = call.exported;
  options.format = call.format.value_or(options.format);
  options.max_file_size = call.save.max_file_size;
  TP_ASSIGN_OR_RETURN(const auto remarks, Watched([&](const Progress& progress) {
                        return Export(checkpoint, ExpandHome(call.second), options, progress);
                      }));
  for (const std::string& remark : remarks) std::cerr << "tiepoint: " << remark << '\n';
  call.report->Done("exported", checkpoint.info().name);
  return absl::OkStatus();
}

absl::Status DiffCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Operand first, OpenOperand(call.argument, call));
  TP_ASSIGN_OR_RETURN(const Operand second, OpenOperand(call.second, call));
  TP_ASSIGN_OR_RETURN(const Comparison comparison, Watched([&](const Progress& progress) {
                        return Diff(first, second, progress);
                      }));
  call.report->Differences(comparison);
  return comparison.differences.empty() ? absl::OkStatus() : absl::FailedPreconditionError("");
}

}  // namespace tiepoint
