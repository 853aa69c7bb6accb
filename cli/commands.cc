#include "cli/commands.h"

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <iostream>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/daemon.h"
#include "client/run_client.h"
#include "client/target.h"
#include "shard/status_macros.h"
#include "shard/text.h"
#include "store/names.h"
#include "store/storage.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;

struct Named {
  RunClient run;
  std::string name;
};

// Splits TARGET/NAME.
absl::StatusOr<Named> Locate(const Invocation& call) {
  std::string text = call.argument;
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
    return absl::InvalidArgumentError(absl::StrCat(
        Quote(call.argument), " names no checkpoint; write grpc://HOST:PORT/RUN/NAME"));
  }
  TP_ASSIGN_OR_RETURN(RunClient run, RunClient::Connect(target, call.connect));
  return Named{std::move(run), text.substr(slash + 1)};
}

absl::Status Change(const Invocation& call,
                    absl::Status (RunClient::*method)(std::string_view) const,
                    const std::string& deed) {
  TP_ASSIGN_OR_RETURN(Named checkpoint, Locate(call));
  // Resolved here, so that the output says which one it was.
  if (checkpoint.name == kLatest) {
    TP_ASSIGN_OR_RETURN(const std::optional<Info> latest, checkpoint.run.Latest());
    if (latest) checkpoint.name = latest->name;
  }
  TP_RETURN_IF_ERROR((checkpoint.run.*method)(checkpoint.name));
  call.report.Done(deed, checkpoint.name);
  return absl::OkStatus();
}

// A mistyped folder, or a checkpoint in place of its run, should not look like an empty run.
absl::Status CheckIsRun(const std::string& folder) {
  std::error_code ignored;
  if (!fs::exists(folder, ignored)) {
    return absl::NotFoundError(absl::StrCat("there is no folder ", Quote(folder)));
  }
  if (fs::exists(fs::path(folder) / kManifestFile, ignored)) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quote(folder), " is a checkpoint; use `show`, or list the folder above it"));
  }
  return absl::OkStatus();
}

void DrawProgress(int64_t done, int64_t total) {
  constexpr int64_t kWidth = 30;
  const int64_t filled = total > 0 ? done * kWidth / total : 0;
  std::cerr << "\r\033[K[" << std::string(filled, '#') << std::string(kWidth - filled, ' ') << "] "
            << FormatBytes(done) << " of " << FormatBytes(total);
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
    if (!absl::StrContains(call.argument, "://")) TP_RETURN_IF_ERROR(CheckIsRun(target.run));
    TP_RETURN_IF_ERROR(add(call.argument, std::nullopt));
  }
  call.report.List(listings);
  return absl::OkStatus();
}

absl::Status ShowCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Named named, Locate(call));
  TP_ASSIGN_OR_RETURN(const Checkpoint checkpoint, named.run.Open(named.name));
  call.report.Show(checkpoint);
  return absl::OkStatus();
}

absl::Status VerifyCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Named named, Locate(call));
  const bool on_terminal = isatty(STDERR_FILENO) == 1;
  const absl::Status status =
      named.run.Verify(named.name, {}, on_terminal ? DrawProgress : nullptr);
  if (on_terminal) std::cerr << "\r\033[K";
  if (status.ok()) call.report.Done("verified", named.name);
  return status;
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
  call.report.Saves(saves);
  return absl::OkStatus();
}

}  // namespace tiepoint
