#include "cli/runs_table.h"

#include <ostream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "base/text.h"
#include "cli/table.h"
#include "json/to_json.h"

namespace tiepoint {
namespace {

std::string NowOf(const v1::RunSummary& run) {
  if (run.has_failure()) return Printable(run.failure().message());
  std::vector<std::string> notes;
  if (run.has_trainer()) {
    const int64_t idle = run.trainer().idle_ms() / 1000;
    notes.push_back(absl::StrCat("trained by ", Printable(run.trainer().who())));
    if (idle >= 60) notes.push_back("no step for " + absl::FormatDuration(absl::Seconds(idle)));
  }
  for (const v1::SaveProgress& save : run.saves())
    notes.push_back(
        absl::StrCat("saving ", Printable(save.name()), " (", PhaseName(save.phase()), ")"));
  if (run.damaged() > 0) notes.push_back(absl::StrCat(run.damaged(), " damaged"));
  return absl::StrJoin(notes, "; ");
}

}  // namespace

void PrintRuns(const std::vector<v1::RunSummary>& runs, std::ostream& out) {
  std::vector<std::vector<std::string>> rows = {
      {"RUN", "CHECKPOINTS", "SIZE", "STATE", "LAST", "STEP", "TIME", "NOW"}};
  int64_t checkpoints = 0;
  int64_t size = 0;
  int64_t state_size = 0;
  for (const v1::RunSummary& run : runs) {
    const v1::RunSummary::Commit& last = run.last();
    const std::string time = absl::FormatTime(
        "%Y-%m-%d %H:%M:%S", absl::FromUnixSeconds(last.time().seconds()), absl::LocalTimeZone());
    rows.push_back({Printable(run.name()), absl::StrCat(run.checkpoints()), FormatBytes(run.size()),
                    FormatBytes(run.state_size()), run.has_last() ? Printable(last.name()) : "-",
                    last.has_step() ? absl::StrCat(last.step()) : "-", run.has_last() ? time : "-",
                    NowOf(run)});
    checkpoints += run.checkpoints();
    size += run.size();
    state_size += run.state_size();
  }
  rows.push_back({absl::StrCat("total of ", runs.size(), runs.size() == 1 ? " run" : " runs"),
                  absl::StrCat(checkpoints), FormatBytes(size), FormatBytes(state_size)});
  PrintTable(rows, out);
}

}  // namespace tiepoint
