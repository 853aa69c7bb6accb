#include "store/catalogue/pruning.h"

#include <memory>
#include <optional>
#include <ranges>
#include <set>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "store/catalogue/commit_protocol.h"
#include "store/catalogue/line.h"
#include "store/catalogue/own_files.h"
#include "store/catalogue/strip.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

// What is in use goes after a later save, and another process may be pruning too.
absl::Status UnlessSpared(const absl::Status& status) {
  const bool is_spared = KindOf(status) == ErrorKind::kNone &&
                         (absl::IsAborted(status) || absl::IsFailedPrecondition(status));
  return is_spared || absl::IsNotFound(status) ? absl::OkStatus() : status;
}

absl::StatusOr<bool> PruneOne(const Catalogue& run, const Listed& checkpoint) {
  const absl::Status status = Unlist(run, checkpoint, Removal::kPrune);
  if (status.ok()) run.Log(absl::StrCat("pruned ", Quote(checkpoint.summary.name())));
  TP_RETURN_IF_ERROR(UnlessSpared(status));
  return status.ok();
}

// A commit that has lost a file must not stand in for a whole one. This checks the files of the
// newest and the best commits that are to stay, until it finds a damaged one.
absl::StatusOr<bool> MarkDamaged(const Catalogue& run, Listing& commits, const Listing& expired,
                                 const v1::Retention& retention,
                                 std::set<const Listed*>& looked_at) {
  // Each costs a request for each of its files.
  constexpr int kMostLookedAt = 16;
  const absl::flat_hash_set<std::shared_ptr<const Listed>> going(expired.begin(), expired.end());
  int newest = 0;
  int ranked = 0;
  for (std::shared_ptr<const Listed>& commit : std::views::reverse(commits)) {
    if (going.contains(commit) || !IsSound(commit->summary) || commit->summary.has_damage())
      continue;
    const bool may_be_best = commit->manifest().metrics().contains(retention.best_metric());
    if (++newest > kMostLookedAt && (!may_be_best || ++ranked > kMostLookedAt)) continue;
    if (!looked_at.insert(commit.get()).second) continue;
    const absl::Status whole = CheckFileSizes(run.storage(), *commit);
    if (whole.ok()) continue;
    if (!absl::IsDataLoss(whole)) return whole;
    const auto damaged = std::make_shared<Listed>(*commit);
    *damaged->summary.mutable_damage() = ToProto(whole);
    commit = damaged;
    return true;
  }
  return false;
}

// Whether any has gone. The expired leave `commits`, even those that are spared for now.
absl::StatusOr<bool> PruneAmong(const Catalogue& run, Listing& commits,
                                const v1::Retention& retention,
                                Rescues rescues = Rescues::kDoNotCount) {
  Listing expired;
  std::set<const Listed*> looked_at;
  for (bool found_damage = true; found_damage;) {
    TP_ASSIGN_OR_RETURN(expired, FindExpired(commits, retention, rescues));
    if (expired.empty()) return false;
    TP_ASSIGN_OR_RETURN(found_damage, MarkDamaged(run, commits, expired, retention, looked_at));
  }
  const absl::flat_hash_set<std::shared_ptr<const Listed>> going(expired.begin(), expired.end());
  std::erase_if(commits, [&](const auto& one) { return going.contains(one); });
  absl::Status status;
  bool any = false;
  for (const auto& checkpoint : expired) {
    const absl::StatusOr<bool> gone = PruneOne(run, *checkpoint);
    status.Update(gone.status());
    any |= gone.value_or(false);
  }
  TP_RETURN_IF_ERROR(status);
  return any;
}

absl::Status StripAmong(const Catalogue& run, Listing commits, const v1::Retention& retention) {
  if (retention.keep_state() == 0) return absl::OkStatus();
  Listing due;
  std::set<const Listed*> looked_at;
  for (bool found_damage = true; found_damage;) {
    due = FindStrippable(commits, retention);
    if (due.empty()) break;
    TP_ASSIGN_OR_RETURN(found_damage, MarkDamaged(run, commits, due, retention, looked_at));
  }
  TP_ASSIGN_OR_RETURN(const Listing unfinished, FindUnfinishedStrips(run));
  due.insert(due.end(), unfinished.begin(), unfinished.end());
  absl::Status status;
  for (const auto& one : due) {
    const v1::Reference same = ReferenceTo(one->summary.name(), one->manifest().id());
    status.Update(UnlessSpared(Strip(run, same, IgnoreProgress).status()));
  }
  return status;
}

// Stripping comes second: it would be wasted on what is pruned, which is no substitute either.
absl::Status PruneAndStrip(const Catalogue& run, Listing commits, const v1::Retention& retention) {
  const bool only_strips = retention.keep_state() > 0 && !HasRule(retention);
  absl::Status status =
      only_strips ? absl::OkStatus() : PruneAmong(run, commits, retention).status();
  status.Update(StripAmong(run, std::move(commits), retention));
  return status;
}

}  // namespace

absl::Status Prune(const Catalogue& run, const v1::Retention& retention,
                   std::string_view just_committed) {
  TP_ASSIGN_OR_RETURN(Listing settled, run.ListSettled(just_committed));
  return PruneAndStrip(run, std::move(settled), retention);
}

bool PruneForRoom(const Catalogue& run, const v1::Retention& retention) {
  if (!HasRule(retention)) return false;
  Listing settled = run.ListSettled().value_or(Listing());
  return PruneAmong(run, settled, retention, Rescues::kCountAsSaves).value_or(false);
}

absl::Status PruneMirrored(const Catalogue& run, const v1::Retention& retention,
                           std::string_view source) {
  TP_ASSIGN_OR_RETURN(Catalogue::Scanned scanned, run.Scan());
  Listing& copies = scanned.checkpoints;
  std::erase_if(copies, [&](const auto& one) {
    return one->summary.origin() != v1::ORIGIN_MIRRORED || one->manifest().run_id() != source;
  });
  // Where nothing can be overwritten, an amended commit has been copied beside its earlier copy.
  for (size_t i = copies.size(); i-- > 1;) {
    if (!IsSameCommit(copies[i - 1]->manifest(), copies[i]->manifest())) continue;
    TP_RETURN_IF_ERROR(PruneOne(run, *copies[i - 1]).status());
    copies.erase(copies.begin() + (i - 1));
  }
  return PrunesOrStrips(retention) ? PruneAndStrip(run, std::move(copies), retention)
                                   : absl::OkStatus();
}

absl::Status PruneNamed(const Catalogue& run, std::string_view name) {
  TP_ASSIGN_OR_RETURN(const std::optional<Listed> checkpoint, run.Find(name));
  if (!checkpoint || checkpoint->summary.copied()) return absl::OkStatus();
  return PruneOne(run, *checkpoint).status();
}

}  // namespace tiepoint
