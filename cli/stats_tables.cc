#include "cli/stats_tables.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <ostream>
#include <ranges>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "cli/table.h"
#include "shard/describe.h"
#include "store/storage.h"

namespace tiepoint {
namespace {

using Rows = std::vector<std::vector<std::string>>;

constexpr size_t kBriefRows = 20;
// Of a run: for this many of the first tensors, a table shows this many checkpoints.
constexpr int kTensorsByStep = 3;
constexpr int kStepsAround = 9;

std::string Size(double value) { return absl::StrFormat("%.4g", value); }

std::string NameOf(const TensorName& name) { return Printable(JoinPath(name.part, name.name)); }

void NoteLeftOut(size_t all, size_t shown, std::ostream& out) {
  if (all > shown) out << "and " << all - shown << " more tensors; --all shows them\n";
}

void PrintBySteps(const History& history, const History::Series& series, std::ostream& out) {
  const int count = static_cast<int>(history.checkpoints.size());
  const int first = std::max(std::min(series.at - (kStepsAround / 2), count - kStepsAround), 0);
  Rows rows = {{"CHECKPOINT", "STEP", "RMS", "LARGEST", "NON-FINITE"}};
  for (int at = first; at < std::min(first + kStepsAround, count); ++at) {
    const Info& info = history.checkpoints[at];
    const std::optional<Magnitudes>& point = series.points[at];
    rows.push_back({Printable(info.name), info.step ? absl::StrCat(*info.step) : "-",
                    point ? Size(point->rms) : "-", point ? Size(point->largest) : "-",
                    point ? absl::StrCat(point->non_finite) : "-",
                    info.abandoned ? "abandoned" : ""});
  }
  out << '\n' << NameOf(series.name) << '\n';
  PrintTable(rows, out);
}

}  // namespace

void PrintStats(const std::vector<TensorStats>& tensors, bool brief, std::ostream& out) {
  Rows rows = {{"TENSOR", "DTYPE", "SHAPE", "RMS", "LARGEST", "NON-FINITE"}};
  for (const auto& [tensor, values] :
       std::views::take(tensors, brief ? kBriefRows : tensors.size())) {
    rows.push_back({NameOf({tensor->part, tensor->name}), std::string(DTypeName(tensor->dtype)),
                    FormatShape(tensor->shape), Size(values.rms), Size(values.largest),
                    absl::StrCat(values.non_finite)});
  }
  PrintTable(rows, out);
  NoteLeftOut(tensors.size(), rows.size() - 1, out);
}

void PrintChanges(const History& history, bool brief, std::ostream& out) {
  Rows rows = {{"TENSOR", "CHANGE", "AT", "RMS THERE", "LARGEST THERE", "NON-FINITE THERE"}};
  const std::vector<History::Series>& all = history.tensors;
  for (const History::Series& series : std::views::take(all, brief ? kBriefRows : all.size())) {
    const std::optional<Magnitudes>& there = series.points[series.at];
    if (series.change == 1 || !there) {
      rows.push_back({NameOf(series.name), "none"});
      continue;
    }
    rows.push_back({NameOf(series.name),
                    std::isinf(series.change) ? "not finite" : Size(series.change) + "x",
                    Printable(history.checkpoints[series.at].name), Size(there->rms),
                    Size(there->largest), absl::StrCat(there->non_finite)});
  }
  PrintTable(rows, out);
  NoteLeftOut(all.size(), rows.size() - 1, out);
  for (const History::Series& series : std::views::take(all, kTensorsByStep))
    PrintBySteps(history, series, out);
}

}  // namespace tiepoint
