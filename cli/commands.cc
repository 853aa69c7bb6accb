#include "cli/commands.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <iostream>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "cli/arguments.h"
#include "cli/progress.h"
#include "cli/watched.h"
#include "client/run/many_runs.h"
#include "client/run/target.h"
#include "copy/copy.h"
#include "copy/mirror.h"
#include "store/admin/save_status.h"
#include "store/names.h"
#include "store/open_storage.h"
#include "store/storage.h"
#include "tiepoint/client/run_client.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;

absl::Status Change(const Invocation& call,
                    absl::Status (RunClient::*method)(const CheckpointRef&) const,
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

// Has nobody read an import who may not read all of its source.
void KeepAsPrivateAs(const ModelFolder& source) {
  std::set<std::string> paths = {source.path};
  for (const TensorInfo& tensor : source.tensors) paths.insert(tensor.file);
  for (const auto& [attached, path] : source.others.attachments) paths.insert(path);
  mode_t mask = Umask();
  for (const std::string& path : paths) {
    struct stat status{};
    if (stat(path.c_str(), &status) != 0) continue;
    if ((status.st_mode & S_IRGRP) == 0) mask |= S_IRWXG;
    if ((status.st_mode & S_IROTH) == 0) mask |= S_IRWXO;
  }
  umask(mask);
}

// Adds the tensors that --keep-float32 names. With that option the user answers for every model.
absl::Status AddKeptInFloat32(const Checkpoint& checkpoint, Selection kept, Float32Names& names) {
  if (kept.patterns.empty()) return absl::OkStatus();
  std::erase(kept.patterns, "none");
  Matches matches(kept);
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    if (tensor.part == kStatePart) continue;
    std::vector<std::string>& of_part = names[tensor.part];
    if (!kept.patterns.empty() && matches.Includes(tensor.part, tensor.name))
      of_part.push_back(tensor.name);
  }
  return matches.Check(absl::StatusCode::kNotFound, "--keep-float32");
}

absl::StatusOr<std::vector<v1::RunSummary>> FindRuns(const Invocation& call) {
  ProgressBar bar;
  return SummariseRunsOf(call.argument, call.connect, [&](int64_t folders) {
    bar.Show(absl::StrCat("looked into ", folders, " folders"));
    return absl::OkStatus();
  });
}

// For a folder or a prefix that has no checkpoint itself. False if no run lies below it either.
absl::StatusOr<bool> ReportRunsBelow(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const auto runs, FindRuns(call));
  // A new run has its private folder already, and may hold the runs of a search.
  if (std::ranges::all_of(runs, [](const auto& run) { return run.name() == kThisRun; }))
    return false;
  call.report->Runs(runs);
  return true;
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
  if (target.daemon && target.run.empty() && !call.json) return RunsCommand(call);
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
    if (listings.empty() && !target.daemon) {
      TP_ASSIGN_OR_RETURN(const bool is_done, ReportRunsBelow(call));
      if (is_done) return absl::OkStatus();
    }
  }
  call.report->List(listings);
  return absl::OkStatus();
}

absl::Status RunsCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const auto runs, FindRuns(call));
  call.report->Runs(runs);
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

absl::Status RollbackCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Named named, Locate(call.argument, call.connect));
  TP_ASSIGN_OR_RETURN(const Info latest, named.run.RollBack(named.name));
  call.report->Done("rolled back to", latest.name);
  std::vector<std::string> abandoned;
  for (const Info& info : named.run.List().value_or(std::vector<Info>())) {
    if (info.abandoned) abandoned.push_back(Quote(info.name));
  }
  if (abandoned.empty()) return absl::OkStatus();
  call.connect.on_warning(absl::StrCat("abandoned: ", FormatList(abandoned),
                                       ". A rollback to one restores it, until retention prunes "
                                       "it; pin what must stay"));
  return absl::OkStatus();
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
    if (!HasCheckpoints(call.argument, call.connect)) {
      TP_ASSIGN_OR_RETURN(const bool is_done, ReportRunsBelow(call));
      if (is_done) return absl::OkStatus();
    }
    TP_ASSIGN_OR_RETURN(auto storage, OpenStorage(target.run));
    TP_ASSIGN_OR_RETURN(const auto shown, ReadSaveStatus(Catalogue(std::move(storage), "")));
    call.report->Saves(shown);
    return absl::OkStatus();
  }
  if (target.run.empty() && !call.json) {
    TP_RETURN_IF_ERROR(RunsCommand(call));
    std::cout << '\n';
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
  KeepAsPrivateAs(source);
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
  TP_RETURN_IF_ERROR(AddKeptInFloat32(checkpoint, call.selection, options.float32));
  TP_ASSIGN_OR_RETURN(const auto remarks, Watched([&](const Progress& progress) {
                        return Export(checkpoint, ExpandHome(call.second), options, progress);
                      }));
  for (const std::string& remark : remarks) std::cerr << "tiepoint: " << remark << '\n';
  call.report->Done("exported", checkpoint.info().name);
  return absl::OkStatus();
}

absl::Status DiffCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Operand first, OpenOperand(call.argument, call.connect));
  TP_ASSIGN_OR_RETURN(const Operand second, OpenOperand(call.second, call.connect));
  Matches matches(call.selection);
  TP_ASSIGN_OR_RETURN(Comparison comparison, Watched([&](const Progress& progress) {
                        return Diff(first, second, progress,
                                    std::bind_front(&Matches::Includes, &matches));
                      }));
  TP_RETURN_IF_ERROR(matches.Check(absl::StatusCode::kInvalidArgument));
  if (!call.selection.patterns.empty()) comparison.metadata.clear();
  call.report->Differences(comparison);
  return comparison.differences.empty() && comparison.metadata.empty()
             ? absl::OkStatus()
             : absl::FailedPreconditionError("");
}

}  // namespace tiepoint
