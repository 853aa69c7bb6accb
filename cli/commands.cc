#include "cli/commands.h"

#include <algorithm>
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
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "client/run/daemon.h"
#include "client/run/save_status.h"
#include "client/run/target.h"
#include "client/run_client.h"
#include "convert/copy.h"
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

// Whether `text` is a run that has checkpoints or has had some.
bool IsRun(const std::string& text, ConnectOptions connect) {
  std::error_code ignored;
  if (!absl::StrContains(text, "://")) {
    const fs::path folder = ExpandHome(text);
    if (fs::exists(folder / kManifestFile, ignored)) return false;
    if (fs::exists(folder / kPrivateFolder, ignored)) return true;
  }
  connect.on_warning = [](const std::string&) {};
  const absl::StatusOr<RunClient> run = RunClient::Connect(text, connect);
  return run.ok() && !run->List().value_or(std::vector<Info>()).empty();
}

// A folder with a stray checkpoint in it, or a link to one, is not where a run is kept.
bool HasBeenSavedTo(const std::string& text, const ConnectOptions& connect) {
  if (absl::StrContains(text, "://")) return IsRun(text, connect);
  std::error_code ignored;
  return fs::exists(fs::path(ExpandHome(text)) / kPrivateFolder, ignored);
}

// Notes which patterns of --only have matched a tensor, since any of them may be mistyped.
class Matches {
 public:
  explicit Matches(const Selection& selection)
      : selection_(selection), unmatched_(selection.patterns) {}

  bool Includes(const std::string& part, const std::string& name) {
    std::erase_if(unmatched_, [&](const std::string& pattern) {
      return Selection{.patterns = {pattern}}.Includes(part, name);
    });
    return selection_.Includes(part, name);
  }

  absl::Status Check(absl::StatusCode code) const {
    if (unmatched_.empty()) return absl::OkStatus();
    return {code, absl::StrCat("--only matches no tensor with ", Quote(unmatched_.front()))};
  }

 private:
  const Selection& selection_;
  std::vector<std::string> unmatched_;
};

absl::Status NamesARun(const std::string& argument) {
  return absl::InvalidArgumentError(
      absl::StrCat(Quote(argument), " is a run, not a checkpoint; name one of it, such as ",
                   Quote(absl::StrCat(absl::StripSuffix(argument, "/"), "/", kLatest))));
}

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
    return absl::InvalidArgumentError(absl::StrCat(
        Quote(argument),
        " names no checkpoint; write grpc://HOST:PORT/RUN/NAME, where NAME may be `latest`"));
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
  absl::StatusOr<Checkpoint> checkpoint = named.run.Open(named.name);
  if (absl::IsNotFound(checkpoint.status()) && IsRun(argument, connect)) return NamesARun(argument);
  return checkpoint;
}

// A checkpoint, or whatever can be imported.
absl::StatusOr<Operand> OpenOperand(const std::string& argument, const Invocation& call) {
  const std::string path = ExpandHome(argument);
  std::error_code ignored;
  const auto has = [&](std::string_view file) {
    return fs::exists(fs::path(path) / file, ignored);
  };
  if (fs::exists(path, ignored) && !has(kManifestFile) && !has(kTableFile)) {
    if (has(kPrivateFolder) && !ModelFolder::Open(path).ok()) return NamesARun(argument);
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

// Until it is interrupted, which is no failure.
absl::Status Follow(const Invocation& call) {
  const bool is_run = IsRun(call.argument, call.connect);
  if (!is_run && Open(call.argument, call.connect).ok()) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quote(call.argument), " is a checkpoint, not a run, and --follow needs a run"));
  }
  TP_ASSIGN_OR_RETURN(const auto mirror,
                      Mirror::Between(call.argument, call.second, call.connect, call.retention));
  if (!is_run)
    std::cerr << "tiepoint: waiting for the run " << Quote(call.argument) << " to appear\n";
  while (!is_interrupted) {
    const absl::StatusOr<Info> copy = Watched([&](const Progress& progress) {
      return mirror->CopyNext({.interrupted = [] { return is_interrupted.load(); }}, progress);
    });
    if (is_interrupted && absl::IsCancelled(copy.status())) break;
    TP_RETURN_IF_ERROR(copy.status());
    call.report->Done("copied", copy->path);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ListCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Target target, Target::Parse(call.argument));
  std::vector<ListedRow> listings;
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
  Matches matches(call.selection);
  for (const TensorInfo& one : checkpoint.tensors()) matches.Includes(one.part, one.name);
  TP_RETURN_IF_ERROR(matches.Check(absl::StatusCode::kNotFound));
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
    if (!absl::StrContains(call.argument, "://"))
      TP_RETURN_IF_ERROR(CheckIsRun(ExpandHome(target.run)));
    TP_ASSIGN_OR_RETURN(auto storage, OpenStorage(target.run));
    TP_ASSIGN_OR_RETURN(const auto shown, ReadSaveStatus(Catalogue(std::move(storage), "")));
    call.report->Saves(shown);
    return absl::OkStatus();
  }
  TP_ASSIGN_OR_RETURN(auto saves, ListDaemonSaves(*target.daemon, call.connect));
  if (!target.run.empty())
    std::erase_if(saves, [&](const auto& save) { return save.run() != target.run; });
  call.report->Saves(saves);
  return absl::OkStatus();
}

absl::Status PathCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Open(call.argument, call.connect));
  call.report->Path(checkpoint.info());
  return absl::OkStatus();
}

absl::Status CopyCommand(const Invocation& call) {
  if (call.follow) return Follow(call);
  TP_ASSIGN_OR_RETURN(const Checkpoint source, Open(call.argument, call.connect));
  std::string target = call.second;
  std::string name = source.info().name;
  // As with cp itself, what does not exist yet is a new name if it lies in a run.
  if (const absl::StatusOr<Named> named = Locate(target, call.connect);
      named.ok() && !target.ends_with('/') &&
      (target.starts_with("grpc://") || target.starts_with("grpcs://") ||
       (!IsRun(target, call.connect) && HasBeenSavedTo(named->target, call.connect)))) {
    target = named->target;
    name = named->name;
  }
  TP_ASSIGN_OR_RETURN(const Info copy, Watched([&](const Progress& progress) {
                        return Copy(source, target, name, call.connect, call.save.overwrite,
                                    progress);
                      }));
  call.report->Done("copied", copy.path);
  return absl::OkStatus();
}

absl::Status AmendCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Named named, Locate(call.argument, call.connect));
  std::error_code error;
  const fs::path here = fs::current_path(error);
  const fs::path run = fs::absolute(ExpandHome(named.target), error).lexically_normal();
  const std::optional<Info> latest =
      named.name == kLatest ? named.run.Latest().value_or(std::nullopt) : std::nullopt;
  const std::string name = latest ? latest->name : named.name;
  TP_ASSIGN_OR_RETURN(const auto paths, AmendIn(named.target, name, call.connect));
  for (const std::string& path : paths) {
    const auto size = static_cast<int64_t>(fs::file_size(run / name / path, error));
    std::cerr << "tiepoint: accepted " << Quote(path) << ", which "
              << (error ? "is removed" : "now has " + FormatBytes(size)) << '\n';
  }
  if (fs::current_path(error) != here)
    std::cerr
        << "tiepoint: the current folder has been replaced; enter it again with cd \"$PWD\"\n";
  call.report->Done(paths.empty() ? "unchanged" : "amended", named.name);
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
  Matches matches(call.selection);
  TP_ASSIGN_OR_RETURN(const Comparison comparison, Watched([&](const Progress& progress) {
                        return Diff(first, second, progress,
                                    std::bind_front(&Matches::Includes, &matches));
                      }));
  TP_RETURN_IF_ERROR(matches.Check(absl::StatusCode::kInvalidArgument));
  call.report->Differences(comparison);
  return comparison.differences.empty() ? absl::OkStatus() : absl::FailedPreconditionError("");
}

}  // namespace tiepoint
