#include "store/catalogue/retention.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <optional>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/limits.h"
#include "store/catalogue/line.h"

namespace tiepoint {
namespace {

using Kept = absl::flat_hash_set<const Listed*>;

bool IsGood(const Listed& commit) {
  return IsSound(commit.summary) && !commit.summary.has_damage();
}

bool IsNamed(const Listed& commit, const v1::Retention& retention) {
  return std::ranges::count(retention.keep_names(), commit.summary.name()) > 0;
}

// Whether training state of the size `newer` can take the place of `older`. A model that was saved
// with a few notes is no substitute for one with its optimizer.
bool IsSubstitute(int64_t newer, int64_t older) { return newer >= older / 2; }

void DropUnconcerned(Listing& commits, const v1::Retention& retention) {
  if (retention.prefix().empty()) return;
  std::erase_if(commits, [&](const auto& one) {
    return !IsPrefixAndNumber(retention.prefix(), one->manifest().name());
  });
}

absl::StatusOr<Kept> KeptByRules(const Listing& saves, const v1::Retention& retention) {
  Kept kept;
  int64_t room =
      std::max(retention.keep_last(), 1) -
      std::ranges::count_if(saves, [&](const auto& one) { return IsNamed(*one, retention); });
  // The best first, and among equals the newest.
  std::multimap<double, const Listed*> ranked;
  for (const auto& save : std::views::reverse(saves)) {
    const v1::Manifest& manifest = save->manifest();
    const bool is_recent = !IsNamed(*save, retention) && room-- > 0;
    const bool is_milestone = retention.keep_every() > 0 && manifest.has_step() &&
                              manifest.step() % retention.keep_every() == 0;
    if (is_recent || is_milestone || !HasRule(retention)) kept.insert(save.get());
    const auto metric = manifest.metrics().find(retention.best_metric());
    if (metric != manifest.metrics().end() && !std::isnan(metric->second))
      ranked.emplace(retention.best_is_highest() ? -metric->second : metric->second, save.get());
  }
  if (retention.keep_best() > 0 && ranked.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("no checkpoint has the metric ", Quote(retention.best_metric()), " yet"));
  }
  for (const auto& [value, save] : std::views::take(ranked, retention.keep_best()))
    kept.insert(save);
  return kept;
}

void KeepToResumeFrom(Listing commits, Kept& kept) {
  std::erase_if(commits, [](const auto& one) { return !IsGood(*one); });
  kept.insert(Latest(commits));
  while (const Listed* latest = Latest(commits, /*with_state=*/true)) {
    kept.insert(latest);
    const int64_t size = TrainingStateSize(latest->manifest());
    std::erase_if(commits, [&](const auto& one) {
      return IsSubstitute(size, TrainingStateSize(one->manifest()));
    });
  }
}

void KeepUnsound(const Listing& commits, const Listing& saves, const v1::Retention& retention,
                 Kept& kept) {
  const int enough = std::max(retention.keep_last(), 1);
  // Those before this one have enough newer saves.
  const int64_t outlived =
      std::ssize(saves) < enough ? 0 : saves[saves.size() - enough]->manifest().sequence();
  std::vector<const Listed*> series;
  for (const auto& commit : commits) {
    const v1::Checkpoint& summary = commit->summary;
    if (!IsGood(*commit) && (!HasRule(retention) || commit->manifest().sequence() > outlived))
      kept.insert(commit.get());
    if (summary.abandoned()) continue;
    if (summary.diverged().empty()) {
      series.clear();
      continue;
    }
    // Without a rule, only a rescue prunes, and it prunes only earlier rescues.
    if (series.size() > 1 && (HasRule(retention) || series.back()->manifest().rescued()))
      kept.erase(series.back());
    series.push_back(commit.get());
  }
}

}  // namespace

bool HasRule(const v1::Retention& retention) {
  return retention.keep_last() > 0 || retention.keep_best() > 0 || retention.keep_every() > 0;
}

absl::Status CheckRetention(const v1::Retention& retention) {
  if (retention.keep_last() < 0 || retention.keep_best() < 0 || retention.keep_every() < 0 ||
      retention.keep_state() < 0) {
    return absl::InvalidArgumentError(
        "keep_last, keep_best, keep_every and keep_state cannot be negative");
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

absl::StatusOr<Listing> FindExpired(Listing commits, const v1::Retention& retention,
                                    Rescues rescues) {
  DropUnconcerned(commits, retention);
  Listing saves;
  std::ranges::copy_if(commits, std::back_inserter(saves), [&](const auto& one) {
    return IsGood(*one) && (!one->manifest().rescued() || rescues == Rescues::kCountAsSaves);
  });
  TP_ASSIGN_OR_RETURN(Kept kept, KeptByRules(saves, retention));
  KeepToResumeFrom(commits, kept);
  KeepUnsound(commits, saves, retention, kept);
  std::erase_if(commits, [&](const auto& one) {
    return kept.contains(one.get()) || one->summary.pinned() || IsNamed(*one, retention);
  });
  return commits;
}

Listing FindStrippable(Listing commits, const v1::Retention& retention) {
  if (retention.keep_state() == 0) return {};
  DropUnconcerned(commits, retention);
  std::erase_if(commits, [](const auto& one) { return !HasTrainingState(one->manifest()); });
  Listing strippable;
  // How much state the newer saves have. Two saves of one step count as one.
  std::vector<int64_t> newer;
  std::optional<int64_t> step;
  for (const auto& commit : std::views::reverse(commits)) {
    const v1::Manifest& manifest = commit->manifest();
    const int64_t size = TrainingStateSize(manifest);
    const auto substitutes =
        std::ranges::count_if(newer, [&](int64_t one) { return IsSubstitute(one, size); });
    if (substitutes >= retention.keep_state() && !commit->summary.pinned() &&
        !commit->summary.has_damage()) {
      strippable.push_back(commit);
    }
    if (!IsGood(*commit) || manifest.rescued()) continue;
    if (!manifest.has_step() || step != manifest.step()) newer.push_back(0);
    newer.back() = std::max(newer.back(), size);
    step = manifest.has_step() ? std::optional(manifest.step()) : std::nullopt;
  }
  std::ranges::reverse(strippable);
  return strippable;
}

}  // namespace tiepoint
