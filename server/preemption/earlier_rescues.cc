#include "server/preemption/earlier_rescues.h"

#include <algorithm>
#include <chrono>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "snapshot/rescue_rule.h"
#include "store/catalogue/line.h"

namespace tiepoint {
namespace {

using Clock = std::chrono::steady_clock;

// The time of three renewals of a lease. Waiting for the lease of a dead keeper on another host to
// expire would take far longer.
constexpr absl::Duration kLongestSilence = absl::Seconds(90);

absl::Duration Since(Clock::time_point then) { return absl::FromChrono(Clock::now() - then); }

absl::Duration PauseAfter(absl::Duration waited) {
  return std::clamp(waited / 20, absl::Milliseconds(5), absl::Seconds(1));
}

std::optional<absl::Duration> IfPassed(absl::Duration timeout, Clock::time_point start) {
  return Since(start) > timeout ? std::optional(timeout) : std::nullopt;
}

}  // namespace

absl::StatusOr<RescueRecord::Standing> EarlierRescues::StandingOf(const RescueRecord& record) {
  using Standing = RescueRecord::Standing;
  TP_ASSIGN_OR_RETURN(const Standing standing, record.Look());
  if (standing != Standing::kPending) return standing;
  TP_ASSIGN_OR_RETURN(const absl::Time renewal, record.LastRenewal());
  Sign& sign = signs_[record.id()];
  // While the storage is out of reach, the keepers cannot renew either.
  const absl::Duration watched = std::min(Since(sign.looked), absl::Seconds(5));
  sign = {renewal, sign.renewal == renewal ? sign.silence + watched : absl::ZeroDuration(),
          Clock::now()};
  return sign.silence > kLongestSilence ? Standing::kOver : standing;
}

absl::StatusOr<EarlierRescues::Left> EarlierRescues::Pass(
    const std::string& own, bool settles, std::optional<absl::Duration> overdue_after) {
  using Standing = RescueRecord::Standing;
  TP_ASSIGN_OR_RETURN(const auto records, RescueRecord::OfOthers(run_, own));
  Left left;
  for (const RescueRecord& record : records) {
    TP_ASSIGN_OR_RETURN(const Standing standing, StandingOf(record));
    if (standing == Standing::kJobLives) {
      left.has_living_job = true;
    } else if (standing == Standing::kPending && !(settles && overdue_after)) {
      left.pending.push_back(record);
    } else if (settles) {
      TP_RETURN_IF_ERROR(record.Settle(standing == Standing::kOver
                                           ? "a keeper has ended with it"
                                           : absl::StrCat("its keepers did not finish within ",
                                                          absl::FormatDuration(*overdue_after))));
    }
  }
  return left;
}

std::optional<v1::Offer> EarlierRescues::OfferOf(const RescueRecord& record,
                                                 const v1::Resolve& wanted) const {
  v1::Offer offer;
  // It may be only half written.
  if (!offer.ParseFromString(record.ReadOffer().value_or("")) || !offer.has_keeper())
    return std::nullopt;
  const v1::Manifest& manifest = offer.checkpoint().manifest();
  const bool is_meant = wanted.checkpoint().name() == kLatest
                            ? !wanted.with_state() || HasTrainingState(manifest)
                            : wanted.checkpoint().id() == manifest.id();
  if (!is_meant) return std::nullopt;
  const absl::StatusOr<Catalogue::Scanned> scanned = run_.Scan();
  if (!scanned.ok() || !CheckSnapshotStands(*scanned, manifest.term()).ok()) return std::nullopt;
  return offer;
}

void EarlierRescues::Look(const std::string& own) {
  if (all_settled_ || watcher_.joinable()) return;
  const RetryScope retries({.timeout = absl::Seconds(10)});
  const absl::StatusOr<Left> left = Pass(own, /*settles=*/false, std::nullopt);
  Conclude(own, left.ok() && !left->pending.empty(), absl::InfiniteDuration());
}

std::optional<v1::Offer> EarlierRescues::Settle(const std::string& own, const Wait& wait) {
  if (all_settled_) return std::nullopt;
  watcher_ = {};
  // A lease can outlast its job until the keepers have noticed, and a restart may be quicker.
  const absl::Duration grace =
      std::exchange(has_looked_, true) ? absl::ZeroDuration() : absl::Seconds(1);
  std::optional<v1::Offer> offer;
  bool is_pending = false;
  for (const Clock::time_point start = Clock::now();; absl::SleepFor(PauseAfter(Since(start)))) {
    // A store that fails here fails the call too. On a read-only mount the job is only a reader.
    const absl::StatusOr<Left> left = Pass(own, /*settles=*/true, IfPassed(wait.timeout, start));
    is_pending = left.ok() && !left->pending.empty();
    if (!left.ok() || !wait.is_wanted()) break;
    if (left->has_living_job && Since(start) < grace) continue;
    all_settled_ = !is_pending && !left->has_living_job;
    // Take an offer only if one rescue is pending. With two, this job's snapshots would be the
    // third set in memory.
    if (left->pending.size() == 1 && wait.wanted != nullptr)
      offer = OfferOf(left->pending.front(), *wait.wanted);
    if (!is_pending || offer) break;
  }
  if (offer)
    offered_ = ReferenceTo(offer->checkpoint().name(), offer->checkpoint().manifest().id());
  Conclude(own, is_pending, wait.timeout);
  return offer;
}

void EarlierRescues::Conclude(const std::string& own, bool is_pending, absl::Duration timeout) {
  Report(is_pending);
  if (!is_pending) return;
  watcher_ = std::jthread(std::bind_front(&EarlierRescues::Watch, this), own, timeout);
}

void EarlierRescues::Watch(const std::stop_token& stop, const std::string& own,
                           absl::Duration timeout) {
  absl::Notification stopped;
  const std::stop_callback wake(stop, [&] { stopped.Notify(); });
  const RetryScope retries(
      {.timeout = absl::Seconds(10), .given_up = [&] { return stop.stop_requested(); }});
  for (const Clock::time_point start = Clock::now(); !stopped.WaitForNotificationWithTimeout(
           absl::Milliseconds(20) + PauseAfter(Since(start)));) {
    // Only a job that has gone on from a snapshot has a reason to fence its rescue.
    const absl::StatusOr<Left> left = Pass(own, offered_.has_value(), IfPassed(timeout, start));
    if (left.ok() && left->pending.empty()) return Report(/*is_pending=*/false);
  }
}

void EarlierRescues::Report(bool is_pending) {
  v1::EarlierRescue now = is_pending ? v1::EARLIER_RESCUE_PENDING : v1::EARLIER_RESCUE_UNSPECIFIED;
  if (!is_pending && offered_ && !run_.Find(*offered_).value_or(std::nullopt))
    now = v1::EARLIER_RESCUE_LOST;
  if (!is_pending) offered_.reset();
  if (!is_pending && told_ == v1::EARLIER_RESCUE_LOST) return;
  if (std::exchange(told_, now) != now) tell_(now);
}

}  // namespace tiepoint
