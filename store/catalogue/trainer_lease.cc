#include "store/catalogue/trainer_lease.h"

#include <algorithm>
#include <set>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/random_id.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/catalogue/commit.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

using Clock = std::chrono::steady_clock;

constexpr absl::Duration kLongestSilence = absl::Seconds(30);
constexpr std::string_view kLease = ".lease-";
constexpr std::string_view kBeat = ".beat-";
constexpr std::string_view kTry = ".try-";
constexpr std::string_view kOusted = ".ousted";

absl::Duration Since(Clock::time_point then) { return absl::FromChrono(Clock::now() - then); }

// An object store charges for each.
absl::Duration BeatInterval(const Catalogue& run) {
  return absl::Seconds(run.storage().traits().is_file_system ? 1 : 2);
}

int64_t TermOf(std::string_view file) {
  int64_t term = 0;
  return absl::SimpleAtoi(file.substr(0, file.find('.')), &term) ? term : 0;
}

std::string TermPath(const Catalogue& run, int64_t term, std::string_view ending = "") {
  return run.Path(kTrainerFolder, absl::StrCat(term, ending));
}

// The last term, as one look at the folder shows it.
struct LastTerm {
  static absl::StatusOr<LastTerm> Of(const Catalogue& run) {
    LastTerm holder;
    TP_ASSIGN_OR_RETURN(holder.files, run.storage().List(run.Path(kTrainerFolder)));
    for (const std::string& file : holder.files) {
      if (file == absl::StrCat(TermOf(file))) holder.term = std::max(holder.term, TermOf(file));
    }
    holder.last_sign = absl::StrCat(holder.term);
    for (const std::string& file : holder.files) {
      if (file.starts_with(absl::StrCat(holder.term, kBeat))) holder.last_sign = file;
    }
    return holder;
  }

  absl::StatusOr<bool> HasEnded(const Catalogue& run) const {
    for (const std::string& file : files) {
      if (!file.starts_with(absl::StrCat(term, kLease))) continue;
      TP_ASSIGN_OR_RETURN(const bool lives, run.storage().IsLeased(run.Path(kTrainerFolder, file)));
      if (lives) return false;
    }
    return true;
  }

  absl::Duration Idle() const {
    int64_t ms = 0;
    const size_t at = last_sign.rfind('-');
    return absl::Milliseconds(
        at != std::string::npos && absl::SimpleAtoi(last_sign.substr(at + 1), &ms) ? ms : 0);
  }

  std::string Describe(const Catalogue& run) const {
    const auto file = run.storage().Open(TermPath(run, term), Caching::kCached);
    const std::string who = file.ok() ? ReadAll(**file, 4096).value_or("") : "";
    return who.empty() ? "another job" : Printable(who);
  }

  std::vector<std::string> files;
  int64_t term = 0;
  std::string last_sign;  // its newest beat, or else the term's own file
};

// What somebody who waits has seen of one holder.
struct Watch {
  void See(const LastTerm& holder) {
    if (holder.term != term) *this = {.term = holder.term, .last_sign = holder.last_sign};
    if (std::exchange(last_sign, holder.last_sign) == holder.last_sign) return;
    ++beats;
    changed = Clock::now();
    // A beat is seen a little late.
    has_stepped = holder.Idle() + absl::Milliseconds(500) < Since(start);
  }

  // The clocks of two hosts may differ, so an old beat counts only once the next is overdue.
  bool IsSilent(const Catalogue& run) const {
    if (Since(changed) < 3 * BeatInterval(run)) return false;
    const FileStatus sign =
        run.storage().Stat(run.Path(kTrainerFolder, last_sign)).value_or(FileStatus());
    return Since(changed) > kLongestSilence ||
           (beats == 0 && sign.kind == FileStatus::Kind::kFile &&
            absl::Now() - sign.written > kLongestSilence);
  }

  int64_t term = -1;
  std::string last_sign;
  Clock::time_point start = Clock::now();
  Clock::time_point changed = start;
  int beats = 0;
  bool has_stepped = false;
};

}  // namespace

void TrainerPulse::Note(absl::Duration idle) {
  const absl::MutexLock lock(mutex_);
  last_step_ = Clock::now() - absl::ToChronoMilliseconds(
                                  std::clamp(idle, absl::ZeroDuration(), absl::Hours(24 * 365)));
}

std::optional<absl::Duration> TrainerPulse::Take() {
  const absl::MutexLock lock(mutex_);
  if (!last_step_) return std::nullopt;
  return Since(*std::exchange(last_step_, std::nullopt));
}

absl::StatusOr<std::unique_ptr<TrainerLease>> TrainerLease::Take(const Catalogue& run,
                                                                 const Claim& claim) {
  TP_RETURN_IF_ERROR(run.CheckIsRun());
  const std::string place = Quote(run.storage().Locate(run.Path("")));
  for (Watch watch;; absl::SleepFor(
           std::min(absl::Milliseconds(5) + (Since(watch.start) / 10), BeatInterval(run) / 8))) {
    TP_ASSIGN_OR_RETURN(const LastTerm holder, LastTerm::Of(run));
    TP_ASSIGN_OR_RETURN(const bool has_ended, holder.HasEnded(run));
    watch.See(holder);
    const bool hangs = claim.timeout && watch.beats > 0 && holder.Idle() >= *claim.timeout;
    if (has_ended || hangs || watch.IsSilent(run)) {
      TP_ASSIGN_OR_RETURN(auto lease, TakeAfter(run, claim, holder.term));
      if (lease == nullptr) continue;
      if (!has_ended) {
        run.storage().Mark(TermPath(run, holder.term, kOusted)).IgnoreError();
        run.Warn("took over",
                 absl::StrCat("took ", place, " over from ", holder.Describe(run), ", which ",
                              hangs ? "has stopped making steps" : "has fallen silent"));
      }
      return lease;
    }
    if (!claim.is_wanted()) return absl::AbortedError("the run is held by another job");
    // A job that has just been killed may have got one more beat out.
    const bool may_be_frozen = claim.timeout && Since(watch.start) > 5 * BeatInterval(run);
    if (watch.beats < 2 && !may_be_frozen) continue;
    const std::string held = absl::StrCat(place, " is being trained by ", holder.Describe(run));
    if (!claim.timeout) return absl::FailedPreconditionError(held + "; stop that job first");
    if (watch.beats >= 2 && watch.has_stepped && Since(watch.start) >= *claim.timeout) {
      return absl::DeadlineExceededError(
          absl::StrCat(held, ", which went on for the ", absl::FormatDuration(*claim.timeout),
                       " that this job waited; stop that job, or give this one a run of its own"));
    }
    run.Warn(held, absl::StrCat(held, "; waiting up to ", absl::FormatDuration(*claim.timeout),
                                " for it to end"));
  }
}

absl::StatusOr<std::unique_ptr<TrainerLease>> TrainerLease::Resume(const Catalogue& run,
                                                                   const Claim& claim,
                                                                   int64_t term) {
  std::unique_ptr<TrainerLease> lease(new TrainerLease(run, term));
  TP_RETURN_IF_ERROR(run.storage().MakeDirectories(run.Path(kTrainerFolder)));
  TP_ASSIGN_OR_RETURN(lease->lease_,
                      run.storage().TakeLease(lease->Path(absl::StrCat(kLease, RandomId()))));
  if (claim.pulse != nullptr)
    lease->beater_ = std::thread([self = lease.get(), pulse = claim.pulse] { self->Beat(*pulse); });
  return lease;
}

absl::StatusOr<std::unique_ptr<TrainerLease>> TrainerLease::TakeAfter(const Catalogue& run,
                                                                      const Claim& claim,
                                                                      int64_t last) {
  if (last == 0) {
    // A run may have been put together from copies, or lost its private folder.
    TP_ASSIGN_OR_RETURN(const Catalogue::Scanned scanned, run.Scan());
    for (const auto& one : scanned.checkpoints) last = std::max(last, one->manifest().term());
    for (const v1::Rollback& one : scanned.lineage.rollbacks()) last = std::max(last, one.term());
  }
  // The lease comes first, so that nobody takes the new holder for one that has ended.
  TP_ASSIGN_OR_RETURN(auto lease, Resume(run, claim, last + 1));
  const absl::Status created = WriteFile(run.storage(), lease->Path(), claim.who);
  if (absl::IsAlreadyExists(created)) return nullptr;
  TP_RETURN_IF_ERROR(created);
  // A job that fails to succeed itself must not be left fenced by a term that nobody holds.
  absl::Cleanup give_back = [&] { run.storage().Remove(lease->Path()).IgnoreError(); };
  // Old terms are removed, so creating one proves nothing unless it is still the last.
  const absl::Status is_last = lease->Check();
  if (absl::IsAborted(is_last)) return nullptr;
  TP_RETURN_IF_ERROR(is_last);
  TP_RETURN_IF_ERROR(run.storage().SyncDirectory(run.Path(kTrainerFolder)));
  TP_RETURN_IF_ERROR(lease->FenceEarlier());
  std::move(give_back).Cancel();
  return lease;
}

absl::StatusOr<std::unique_ptr<TrainerLease>> TrainerLease::Succeed(const Claim& claim) const {
  TP_RETURN_IF_ERROR(Check());
  TP_ASSIGN_OR_RETURN(auto next, TakeAfter(run_, claim, term_));
  if (next != nullptr) return next;
  TP_RETURN_IF_ERROR(Check());
  return absl::AbortedError("another job has just taken the run over");
}

absl::Status TrainerLease::FenceEarlier() const {
  TP_ASSIGN_OR_RETURN(const LastTerm now, LastTerm::Of(run_));
  std::set<int64_t> announcers;
  for (const std::string& file : now.files) {
    if (TermOf(file) < term_ && absl::StrContains(file, kTry)) announcers.insert(TermOf(file));
  }
  for (const int64_t term : announcers) {
    const absl::Status recalled =
        RecallAnnounced(run_, kTrainerFolder, absl::StrCat(term, kTry)).status();
    // The attempt is fenced even if what has its name cannot be read.
    if (KindOf(recalled) == ErrorKind::kStorage) return recalled;
  }
  for (const std::string& file : now.files) {
    if (TermOf(file) < term_ && !file.ends_with(kOusted))
      run_.storage().Remove(run_.Path(kTrainerFolder, file)).IgnoreError();
  }
  return absl::OkStatus();
}

TrainerLease::~TrainerLease() {
  released_.Notify();
  if (beater_.joinable()) beater_.join();
  if (!announced_.empty()) run_.storage().Remove(announced_).IgnoreError();
}

std::string TrainerLease::Path(std::string_view ending) const {
  return TermPath(run_, term_, ending);
}

absl::StatusOr<std::optional<TrainerLease::Holder>> TrainerLease::HolderOf(const Catalogue& run) {
  TP_ASSIGN_OR_RETURN(const LastTerm last, LastTerm::Of(run));
  TP_ASSIGN_OR_RETURN(const bool has_ended, last.HasEnded(run));
  if (has_ended) return std::nullopt;
  return Holder{last.Describe(run), last.Idle()};
}

absl::StatusOr<bool> TrainerLease::WasOusted(const Catalogue& run, int64_t term) {
  return run.storage().Exists(TermPath(run, term, kOusted));
}

absl::Status TrainerLease::Release(const Catalogue& run, int64_t term) {
  TP_ASSIGN_OR_RETURN(const LastTerm last, LastTerm::Of(run));
  for (const std::string& file : last.files) {
    if (file.starts_with(absl::StrCat(term, kLease)))
      TP_RETURN_IF_ERROR(run.storage().Remove(run.Path(kTrainerFolder, file)));
  }
  return absl::OkStatus();
}

void TrainerLease::Beat(TrainerPulse& pulse) {
  const RetryScope retries({.timeout = BeatInterval(run_)});
  std::string last;
  while (!released_.WaitForNotificationWithTimeout(BeatInterval(run_))) {
    const std::optional<absl::Duration> idle = pulse.Take();
    if (!idle) continue;
    // The time serves as a count that goes on across coordinators.
    std::string beat = Path(absl::StrCat(kBeat, absl::ToUnixMillis(absl::Now()), "-",
                                         absl::ToInt64Milliseconds(*idle)));
    if (!run_.storage().Mark(beat).ok()) continue;
    if (!last.empty()) run_.storage().Remove(last).IgnoreError();
    last = std::move(beat);
  }
  if (!last.empty()) run_.storage().Remove(last).IgnoreError();
}

absl::Status TrainerLease::Check() const {
  TP_ASSIGN_OR_RETURN(const LastTerm holder, LastTerm::Of(run_));
  if (holder.term <= term_) return absl::OkStatus();
  return absl::AbortedError(
      absl::StrCat(Quote(run_.storage().Locate(run_.Path(""))), " has been taken over by ",
                   holder.Describe(run_),
                   ", so this job may no longer commit there; end it, or save to another run"));
}

absl::Status TrainerLease::Announce(std::string_view name, std::string_view attempt) {
  if (!announced_.empty()) run_.storage().Remove(announced_).IgnoreError();
  announced_ = Path(absl::StrCat(kTry, attempt));
  // Somebody may have removed the whole run.
  TP_RETURN_IF_ERROR(run_.storage().MakeDirectories(run_.Path(kTrainerFolder)));
  TP_RETURN_IF_ERROR(WriteFile(run_.storage(), announced_, name));
  return Check();
}

}  // namespace tiepoint
