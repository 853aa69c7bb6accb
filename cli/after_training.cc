// The commands for the days after a run: average, strip, stats and ui.

#include <functional>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "average/average.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "cli/arguments.h"
#include "cli/commands.h"
#include "cli/watched.h"
#include "stats/history.h"
#include "stats/stats.h"

namespace tiepoint {
namespace {

absl::Status NeedsRun(const std::string& argument) {
  return absl::InvalidArgumentError(
      absl::StrCat("--last needs one run, and ", Quote(argument), " is not one"));
}

absl::StatusOr<std::vector<Checkpoint>> OpenSources(const Invocation& call) {
  const bool is_run = IsRun(call.sources.front(), call.connect);
  if (call.last > 0) {
    if (call.sources.size() > 1) return absl::InvalidArgumentError("--last needs one run");
    if (!is_run && Open(call.sources.front(), call.connect).ok())
      return NeedsRun(call.sources.front());
    return OpenLastSound(call.sources.front(), call.last, call.connect);
  }
  if (is_run && call.sources.size() == 1) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quote(call.sources.front()), " is a run; say how many of its checkpoints, as in --last 5"));
  }
  TP_RETURN_IF_ERROR(CheckAveragedCount(std::ssize(call.sources)));
  std::vector<Checkpoint> sources;
  for (const std::string& argument : call.sources) {
    TP_ASSIGN_OR_RETURN(Checkpoint one, Open(argument, call.connect));
    sources.push_back(std::move(one));
  }
  return sources;
}

absl::Status StripOne(const std::string& checkpoint, const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Named named, Locate(checkpoint, call.connect));
  const absl::StatusOr<Info> info = Watched([&](const Progress& progress) {
    absl::Status stopped;
    return named.run.Strip(
        named.name, {.interrupted = [&] { return !stopped.ok(); },
                     .on_progress = [&](int64_t done,
                                        int64_t total) { stopped.Update(progress(done, total)); }});
  });
  if (absl::IsNotFound(info.status()) && IsRun(checkpoint, call.connect)) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quote(checkpoint), " is a run, not a checkpoint; name the checkpoints in it to strip"));
  }
  TP_RETURN_IF_ERROR(info.status());
  if (!info->stripped) call.connect.on_warning(Quote(info->name) + " has no training state");
  call.report->Done(info->stripped ? "stripped" : "unchanged", info->name);
  return absl::OkStatus();
}

}  // namespace

absl::Status AverageCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const Named named, Locate(call.second, call.connect));
  TP_ASSIGN_OR_RETURN(const std::vector<Checkpoint> sources, OpenSources(call));
  TP_ASSIGN_OR_RETURN(const Info info, Watched([&](const Progress& progress) {
                        return Average(sources, named.target, named.name, call.connect,
                                       call.save.overwrite, progress);
                      }));
  call.report->Done("averaged", info.path);
  return absl::OkStatus();
}

absl::Status StripCommand(const Invocation& call) {
  if (call.sources.size() == 1) return StripOne(call.sources[0], call);
  // A shell's pattern for a run's checkpoints includes the newest, which is refused.
  int failures = 0;
  for (const std::string& checkpoint : call.sources) {
    absl::Status status = StripOne(checkpoint, call);
    if (absl::IsCancelled(status)) return status;
    if (status.ok()) continue;
    call.connect.on_warning(std::string(status.message()));
    ++failures;
  }
  if (failures == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("could not strip ", failures, " of ", call.sources.size(), " checkpoints"));
}

absl::Status StatsCommand(const Invocation& call) {
  Matches matches(call.selection);
  const NameFilter only = std::bind_front(&Matches::Includes, &matches);
  if (IsRun(call.argument, call.connect)) {
    TP_ASSIGN_OR_RETURN(const History history, Watched([&](const Progress& progress) {
                          return HistoryOf(call.argument, call.connect, call.last, only, progress);
                        }));
    TP_RETURN_IF_ERROR(matches.Check(absl::StatusCode::kNotFound));
    call.report->Changes(history);
    return absl::OkStatus();
  }
  TP_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Open(call.argument, call.connect));
  if (call.last > 0) return NeedsRun(call.argument);
  TP_ASSIGN_OR_RETURN(const auto tensors, Watched([&](const Progress& progress) {
                        return StatsOf(checkpoint, only, progress);
                      }));
  TP_RETURN_IF_ERROR(matches.Check(absl::StatusCode::kNotFound));
  call.report->Stats(tensors);
  return absl::OkStatus();
}

absl::Status PageCommand(const Invocation& call) {
  TP_ASSIGN_OR_RETURN(const auto server,
                      ui::PageServer::Start(call.argument, call.connect, call.page));
  Watched([&](const Progress& /*progress*/) {
    call.report->Done("serving", server->url());
    while (!is_interrupted) absl::SleepFor(absl::Milliseconds(100));
  });
  return absl::OkStatus();
}

}  // namespace tiepoint
