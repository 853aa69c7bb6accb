#include "client/run/follower.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/session/stall_timer.h"
#include "google/protobuf/util/time_util.h"
#include "rpc/status.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/retention.h"
#include "store/names.h"

namespace tiepoint {
namespace {

// Sequence numbers can be compared only within one run, and a run may be removed and begun again.
bool Follows(const v1::Manifest& manifest, const v1::Manifest& earlier) {
  if (manifest.run_id() == earlier.run_id()) return manifest.sequence() > earlier.sequence();
  return manifest.time() > earlier.time();
}

// Whether the run has been put back to a state before `last`, and has given out its numbers again.
bool WasRestored(const Listing& line, const v1::Manifest& last) {
  bool has_reused_number = false;
  for (const auto& one : line) {
    const v1::Manifest& manifest = one->summary.manifest();
    if (manifest.run_id() != last.run_id() || manifest.sequence() > last.sequence()) continue;
    // A caller's time is rounded.
    const int64_t later =
        google::protobuf::util::TimeUtil::DurationToMilliseconds(manifest.time() - last.time());
    if (later == 0 && manifest.sequence() == last.sequence()) return false;
    has_reused_number |= later > 0;
  }
  return has_reused_number;
}

// The run's own commits, or its copies if it has nothing else. With a rule, those that it keeps.
Listing LineOf(const std::vector<v1::Checkpoint>& all, const v1::Retention& wanted) {
  Listing line;
  for (const bool copied : {false, true}) {
    if (!line.empty()) break;
    for (const v1::Checkpoint& one : all) {
      if (one.has_manifest() && one.copied() == copied)
        line.push_back(std::make_shared<Listed>("", one));
    }
  }
  if (!HasRule(wanted)) return line;
  Listing whole = line;
  std::erase_if(whole, [](const auto& one) { return one->summary.has_damage(); });
  const auto expired = FindExpired(whole, wanted).value_or(std::vector<const Listed*>());
  std::erase_if(line, [&](const auto& one) { return std::ranges::count(expired, one.get()) > 0; });
  return line;
}

}  // namespace

Follower::Follower(std::shared_ptr<RunBackend> run, Options options)
    : run_(std::move(run)), options_(std::move(options)), last_(options_.after) {
  HoldAfter(last_ ? last_->sequence() : 0);
}

void Follower::HoldAfter(int64_t sequence) {
  if (std::exchange(held_after_, sequence) == sequence && lease_ != nullptr && !lease_->lost())
    return;
  const RetryScope retries({.timeout = run_->timeout()});
  lease_ = run_->Hold(Catalogue::CommitsAfter(sequence, options_.hold + 1), "");
}

absl::StatusOr<Checkpoint> Follower::Next(const WaitOptions& wait) {
  using Clock = std::chrono::steady_clock;
  in_hand_.reset();
  RetryLimit limit = RetryLimitOf(wait, run_->timeout(), run_->log());
  limit.timeout = run_->timeout();
  const RetryScope retries(std::move(limit));
  StallTimer timer(wait, absl::InfiniteDuration());
  std::optional<std::string> seen;
  Clock::time_point reached = Clock::now();
  for (absl::Duration pause = absl::Milliseconds(10);;
       pause = std::min(pause * 1.2, absl::Seconds(1))) {
    const Clock::time_point start = Clock::now();
    HoldAfter(last_ ? last_->sequence() : 0);
    // A listing costs more, as it looks at every file. But a new copy need not be the latest.
    const absl::StatusOr<v1::Checkpoint> latest = run_->Get(kLatest);
    const std::string id = latest.ok() && !latest->copied() ? latest->manifest().id() : "";
    absl::StatusOr<std::optional<Checkpoint>> next = std::nullopt;
    if (id.empty() || id != seen) next = TryNext();
    if (next.ok()) {
      if (next->has_value()) return *(in_hand_ = *std::move(next));
      seen = id;
      reached = Clock::now();
    } else if (!IsConnectionLost(next.status()) ||
               absl::FromChrono(Clock::now() - reached) > run_->timeout()) {
      return next.status();
    }
    // A long run takes longer to look at, and is looked at less often.
    const Clock::time_point end = Clock::now();
    const absl::Duration rest =
        std::clamp(50 * absl::FromChrono(end - start), pause, absl::Seconds(2));
    while (absl::FromChrono(Clock::now() - end) < rest) {
      TP_RETURN_IF_ERROR(timer.CheckInterrupt());
      if (timer.Idle() > timer.timeout()) {
        return absl::DeadlineExceededError(
            absl::StrCat("no new checkpoint appeared for ", absl::FormatDuration(timer.timeout())));
      }
      absl::SleepFor(std::min(rest, kPollInterval));
    }
  }
}

absl::StatusOr<std::optional<Checkpoint>> Follower::TryNext() {
  for (;;) {
    TP_ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> all, run_->List());
    for (const v1::Checkpoint& one : all) {
      if (one.has_manifest()) continue;
      run_->warn()(one.path(),
                   absl::StrCat("skipped ", Quote(one.path()), ": ", one.damage().message()));
    }
    const Listing line = LineOf(all, options_.wanted);
    // A caller's `after` is of this run, if it can be.
    if (last_ && last_->id().empty() && !line.empty() &&
        line.back()->summary.manifest().sequence() >= last_->sequence()) {
      last_->set_run_id(line.back()->summary.manifest().run_id());
    }
    // Without a run's id, the times decide.
    if (last_ && WasRestored(line, *last_)) last_->clear_run_id();
    WarnOfLateCopies(all);
    const auto found = std::ranges::find_if(
        line, [&](const auto& one) { return !last_ || Follows(one->summary.manifest(), *last_); });
    if (found == line.end()) return std::nullopt;
    const v1::Checkpoint& next = (*found)->summary;
    HoldAfter(next.manifest().sequence() - 1);
    if (lease_ == nullptr) {
      run_->warn()("follower", absl::StrCat("cannot write a lease beside ", Quote(next.path()),
                                            ", so checkpoints may be pruned before they are read"));
    }
    auto reader = run_->Open(next, /*holds=*/true, {});
    if (!reader.ok() && !absl::IsNotFound(reader.status()) && !absl::IsDataLoss(reader.status()))
      return reader.status();
    WarnOfGap(next, all);
    last_ = next.manifest();
    if (reader.ok()) return Checkpoint(*std::move(reader));
    run_->warn()(next.manifest().id(),
                 absl::StrCat("skipped a commit: ", reader.status().message()));
  }
}

void Follower::WarnOfLateCopies(const std::vector<v1::Checkpoint>& all) {
  const bool follows_copies = std::ranges::all_of(
      all, [](const v1::Checkpoint& one) { return one.copied() || !one.has_manifest(); });
  std::set<std::string> ids;
  for (const v1::Checkpoint& one : all) {
    if (!one.has_manifest()) continue;
    const std::string& id = *ids.insert(one.manifest().id()).first;
    if (!follows_copies || !last_ || !listed_ || listed_->contains(id) ||
        Follows(one.manifest(), *last_)) {
      continue;
    }
    run_->warn()(id, absl::StrCat("skipped ", Quote(one.path()),
                                  ": it was copied in after one that is no older"));
  }
  listed_ = std::move(ids);
}

void Follower::WarnOfGap(const v1::Checkpoint& next, const std::vector<v1::Checkpoint>& all) const {
  const v1::Manifest& manifest = next.manifest();
  if (!last_ || HasRule(options_.wanted) || manifest.run_id() != last_->run_id()) return;
  // A commit is numbered above the copies in its run too.
  int64_t before = last_->sequence();
  for (const v1::Checkpoint& other : all) {
    if (other.manifest().sequence() < manifest.sequence())
      before = std::max(before, other.manifest().sequence());
  }
  if (const int64_t missed = manifest.sequence() - before - 1; missed > 0) {
    run_->warn()(absl::StrCat("before ", manifest.id()),
                 absl::StrCat("skipped up to ", missed, missed == 1 ? " commit" : " commits",
                              " before ", Quote(next.path()), ": pruned or replaced while unread"));
  }
}

}  // namespace tiepoint
