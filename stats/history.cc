#include "stats/history.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/run/run_backend.h"
#include "stats/stats.h"
#include "store/catalogue/catalogue.h"
#include "store/format/model_state.h"
#include "tiepoint/client/run_client.h"

namespace tiepoint {
namespace {

using Series = History::Series;

absl::StatusOr<std::vector<Info>> LastCommits(RunBackend& run, int last) {
  const RetryScope retries({.timeout = run.timeout()});
  TP_ASSIGN_OR_RETURN(const RunListing listing, run.List(/*checks_files=*/false));
  std::vector<Info> commits;
  for (const auto& one : listing.checkpoints) {
    const v1::Checkpoint& summary = one->summary;
    if (!summary.has_manifest())
      run.warn()(summary.path(), "passed over " + std::string(DamageOf(summary).message()));
    if (summary.on_line() || summary.abandoned()) commits.push_back(ToInfo(summary));
  }
  if (commits.empty())
    return absl::NotFoundError(absl::StrCat("there is no checkpoint in ", Quote(run.target())));
  if (last > 0 && std::ssize(commits) > last) commits.erase(commits.begin(), commits.end() - last);
  return commits;
}

// A tensor that begins as zeros, as a bias does, has not moved without bound at its first step. So
// a zero counts as the series' median.
double MedianOf(const Series& series, double Magnitudes::* measure) {
  std::vector<double> sizes;
  for (const std::optional<Magnitudes>& point : series.points) {
    if (point && (*point).*measure > 0) sizes.push_back((*point).*measure);
  }
  if (sizes.empty()) return 1;
  const auto middle = sizes.begin() + ((std::ssize(sizes) - 1) / 2);
  std::ranges::nth_element(sizes, middle);
  return *middle;
}

// One weight that jumps inflates the gradients of all layers, and so the optimizer's state, by far
// more than it has moved itself.
bool IsLikelyCause(const Series& series) {
  constexpr double kJump = 10;
  return std::isinf(series.change) ||
         (series.change >= kJump && BelongsToModel(series.name.part, series.name.name));
}

void FindLargestChange(const std::vector<Info>& checkpoints, Series& series) {
  for (const auto measure : {&Magnitudes::rms, &Magnitudes::largest}) {
    const double median = MedianOf(series, measure);
    const auto size_of = [&](const Magnitudes& one) {
      return one.*measure > 0 ? one.*measure : median;
    };
    const Magnitudes* before = nullptr;
    const Magnitudes* before_on_line = nullptr;
    for (int at = 0; const std::optional<Magnitudes>& point : series.points) {
      const Info& checkpoint = checkpoints[at++];
      if (!point) continue;
      // After a rollback, training has gone on from the target, and not from what was abandoned.
      const Magnitudes* from = checkpoint.abandoned ? before : before_on_line;
      const double ratio = from == nullptr ? 1 : size_of(*point) / size_of(*from);
      const bool breaks = point->non_finite > (from == nullptr ? 0 : from->non_finite) &&
                          (from != nullptr || !checkpoint.diverged.empty());
      const double change =
          breaks ? std::numeric_limits<double>::infinity() : std::max(ratio, 1 / ratio);
      if (change > series.change) std::tie(series.change, series.at) = std::pair(change, at - 1);
      before = &*point;
      if (!checkpoint.abandoned) before_on_line = before;
    }
  }
}

class HistoryReader {
 public:
  HistoryReader(std::shared_ptr<RunBackend> run, std::vector<Info> commits, const NameFilter& only,
                const Progress& progress)
      : run_(std::move(run)), only_(only), progress_(progress), history_{std::move(commits)} {
    for (const Info& info : history_.checkpoints) total_ += info.size;
  }

  absl::StatusOr<History> Read() && {
    for (size_t at = 0; at < history_.checkpoints.size(); ++at) {
      Info& info = history_.checkpoints[at];
      TP_RETURN_IF_ERROR(progress_(done_, total_));
      const absl::Status status = ReadOne(at);
      done_ += info.size;
      if (status.ok()) continue;
      // A live run may have pruned it meanwhile.
      if (!absl::IsDataLoss(status) && !absl::IsNotFound(status)) return status;
      if (absl::IsDataLoss(status)) info.damage = status.message();
      run_->warn()(info.id, absl::StrCat("passed over ", Quote(info.name), ": ", status.message()));
    }
    for (Series& series : history_.tensors) FindLargestChange(history_.checkpoints, series);
    std::ranges::stable_sort(history_.tensors, {}, [](const Series& one) {
      return std::tuple(!IsLikelyCause(one), -one.change, one.at);
    });
    return std::move(history_);
  }

 private:
  absl::Status ReadOne(size_t at) {
    const Info& info = history_.checkpoints[at];
    TP_ASSIGN_OR_RETURN(const Checkpoint checkpoint, RunClient(run_).Open(info));
    std::map<const TensorInfo*, size_t> positions;
    for (const TensorInfo* tensor : TensorsToTally(checkpoint, only_)) {
      if (IsStepCount(*tensor)) continue;
      TP_ASSIGN_OR_RETURN(positions[tensor], PositionOf(*tensor));
    }
    TP_ASSIGN_OR_RETURN(
        const auto all, StatsOf(checkpoint, only_, [&](int64_t done, int64_t total) {
          const double share =
              static_cast<double>(done) / static_cast<double>(std::max<int64_t>(total, 1));
          return progress_(done_ + static_cast<int64_t>(share * static_cast<double>(info.size)),
                           total_);
        }));
    for (const auto& [tensor, values] : all) {
      if (const auto found = positions.find(tensor); found != positions.end())
        history_.tensors[found->second].points[at] = values;
    }
    return absl::OkStatus();
  }

  absl::StatusOr<size_t> PositionOf(const TensorInfo& tensor) {
    const auto [place, is_new] = by_name_.try_emplace({tensor.part, tensor.name}, by_name_.size());
    if (!is_new) return place->second;
    if (std::ssize(by_name_) * std::ssize(history_.checkpoints) > kMaxHistoryPoints) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the tensors of ", history_.checkpoints.size(),
                       " checkpoints are more than the limit of ", kMaxHistoryPoints,
                       " in all; choose the last few checkpoints, or only some tensors"));
    }
    history_.tensors.push_back({{tensor.part, tensor.name}});
    history_.tensors.back().points.resize(history_.checkpoints.size());
    return place->second;
  }

  const std::shared_ptr<RunBackend> run_;
  const NameFilter& only_;
  const Progress& progress_;
  History history_;
  std::map<std::pair<std::string, std::string>, size_t> by_name_;
  int64_t done_ = 0;
  int64_t total_ = 0;
};

}  // namespace

absl::StatusOr<History> HistoryOf(const std::string& run, const ConnectOptions& connect, int last,
                                  const NameFilter& only, const Progress& progress) {
  TP_ASSIGN_OR_RETURN(auto backend, MakeBackend(run, connect));
  TP_ASSIGN_OR_RETURN(std::vector<Info> commits, LastCommits(*backend, last));
  return HistoryReader(std::move(backend), std::move(commits), only, progress).Read();
}

}  // namespace tiepoint
