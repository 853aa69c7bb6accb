#include "store/catalogue/retention.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "shard/limits.h"

namespace tiepoint {

bool HasRule(const v1::Retention& retention) {
  return retention.keep_last() > 0 || retention.keep_best() > 0 || retention.keep_every() > 0;
}

absl::Status CheckRetention(const v1::Retention& retention) {
  if (retention.keep_last() < 0 || retention.keep_best() < 0 || retention.keep_every() < 0) {
    return absl::InvalidArgumentError("keep_last, keep_best and keep_every cannot be negative");
  }
  if ((retention.keep_best() > 0) == retention.best_metric().empty()) {
    return absl::InvalidArgumentError("keep_best and best_metric must be given together");
  }
  if (!IsUtf8(retention.best_metric()) || retention.best_metric().size() > kMaxTensorNameBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quote(retention.best_metric()), " cannot name a metric"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<const Listed*>> FindExpired(const Listing& ours,
                                                       const v1::Retention& retention) {
  // The best first, and among equals the newest.
  std::set<std::pair<double, int>> ranked;
  for (int i = 0; i < std::ssize(ours) && retention.keep_best() > 0; ++i) {
    const auto& metrics = ours[i]->summary.manifest().metrics();
    const auto found = metrics.find(retention.best_metric());
    if (found == metrics.end() || std::isnan(found->second)) continue;
    if (ours[i]->summary.manifest().rescued()) continue;
    ranked.emplace(retention.best_is_highest() ? -found->second : found->second, -i);
  }
  if (retention.keep_best() > 0 && ranked.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("no checkpoint has the metric ", Quote(retention.best_metric()), " yet"));
  }
  std::set<int> best;
  for (const auto& [value, position] : ranked) {
    if (std::ssize(best) < retention.keep_best()) best.insert(-position);
  }

  std::vector<const Listed*> expired;
  int recent = 0;
  bool has_clean = false;
  for (int i = static_cast<int>(ours.size()) - 1; i >= 0; --i) {
    const v1::Manifest& manifest = ours[i]->summary.manifest();
    const bool is_last_clean =
        manifest.nan().parameters().empty() && !std::exchange(has_clean, true);
    const bool is_milestone = retention.keep_every() > 0 && manifest.has_step() &&
                              manifest.step() % retention.keep_every() == 0;
    const bool is_kept =
        !manifest.rescued() && (++recent <= std::max(retention.keep_last(), 1) ||
                                !HasRule(retention) || is_milestone || best.contains(i));
    if (!is_kept && !is_last_clean && i + 1 < std::ssize(ours) && !ours[i]->summary.pinned())
      expired.push_back(ours[i].get());
  }
  std::ranges::reverse(expired);
  return expired;
}

}  // namespace tiepoint
