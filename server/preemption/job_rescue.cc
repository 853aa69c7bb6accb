#include "server/preemption/job_rescue.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/catalogue/commit.h"
#include "store/names.h"

namespace tiepoint {

JobRescue::JobRescue(Catalogue run, const v1::Join& first, bool may_save)
    : run_(std::move(run)),
      may_save_(may_save),
      has_keepers_(first.rescued()),
      stands_in_for_(first.stands_in_for()) {}

RescueRecord JobRescue::Record() const {
  return {run_, FingerprintOf(stands_in() ? stands_in_for_ : job_)};
}

void JobRescue::NoteAllConnected(const std::string& job, bool all_connected) {
  job_ = job;
  lease_.reset();
  if (!all_connected || !may_save_ || !(has_keepers_ || stands_in())) return;
  // Without it, opening the rescue fails and says so.
  const RetryScope retries({.timeout = absl::Seconds(10)});
  lease_ = Record()
               .TakeLease(stands_in() ? RescueRecord::Holder::kKeepers : RescueRecord::Holder::kJob)
               .value_or(nullptr);
  // Another job that was quicker to come back to a restarted daemon has taken this one for dead.
  Record().OpenIfBothAreAlive().IgnoreError();
}

void JobRescue::SettleEarlier(absl::Duration timeout, absl::FunctionRef<bool()> is_wanted) {
  // The stand-ins of two jobs that die together must not wait for each other.
  if (all_settled_ || !may_save_ || (stands_in() && has_looked_)) return;
  // A lease can outlast its job until the keepers have noticed, and a restart may be quicker.
  const absl::Duration grace =
      std::exchange(has_looked_, true) || stands_in() ? absl::ZeroDuration() : absl::Seconds(1);
  // A store that fails here fails the call too. On a read-only mount the job is only a reader. And
  // a rescue that is not fenced still commits nothing after a later save.
  all_settled_ = SettleRescues(run_, Record().id(), grace, timeout, is_wanted).value_or(false);
}

absl::StatusOr<int64_t> JobRescue::LastSequence() const {
  TP_ASSIGN_OR_RETURN(const Catalogue::Scanned scanned, run_.Scan());
  int64_t last = 0;
  for (const auto& one : scanned.checkpoints) {
    if (!one->summary.copied()) last = std::max(last, one->summary.manifest().sequence());
  }
  return last;
}

absl::Status JobRescue::CheckIsNewest() const {
  TP_ASSIGN_OR_RETURN(const Catalogue::Scanned scanned, run_.Scan());
  for (const auto& one : scanned.checkpoints) {
    const v1::Manifest& manifest = one->summary.manifest();
    if (one->summary.copied() || manifest.sequence() <= sequence_) continue;
    // A job that hung is rescued when it is killed, which can be long after its successor began.
    if (manifest.rescued() && manifest.has_step() && step_ && manifest.step() < *step_) continue;
    return absl::AbortedError("another job has saved to the run since, and that may be newer");
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> JobRescue::Decide(const std::vector<const v1::Rescue*>& requests) {
  if (!stands_in() || !may_save_)
    return absl::PermissionDeniedError("only stand-ins that may save can rescue a job");
  if (requests.front()->stage() == v1::Rescue::STAGE_OPEN) {
    TP_RETURN_IF_ERROR(Record().Open());
    return LastSequence();
  }
  absl::StatusOr<uint64_t> chosen = 0;
  if (requests.front()->stage() == v1::Rescue::STAGE_CHOOSE) chosen = Choose(requests);
  if (chosen.value_or(0) == 0) NoteOutcome(chosen.status());
  return chosen;
}

absl::StatusOr<uint64_t> JobRescue::Choose(const std::vector<const v1::Rescue*>& requests) {
  TP_RETURN_IF_ERROR(Record().Begin());
  uint64_t covered = 0;
  int64_t sequence = 0;
  std::map<uint64_t, size_t> holders;
  std::map<std::string_view, const v1::SavesSoFar*> reported;
  for (const v1::Rescue* request : requests) {
    const v1::SavesSoFar& saves = request->saves();
    covered = std::max(covered, saves.covered());
    sequence = std::max(sequence, saves.sequence());
    if (!saves.reported_attempt().empty()) reported[saves.reported_attempt()] = &saves;
    for (const uint64_t snapshot : request->snapshots()) ++holders[snapshot];
  }
  // The job's own coordinator may be committing a save at this moment.
  for (const auto& [attempt, saves] : reported) {
    TP_ASSIGN_OR_RETURN(const auto committed, Recall(run_, saves->reported_name(), attempt));
    if (!committed) continue;
    covered = std::max(covered, saves->reported_covers());
    sequence = std::max(sequence, committed->manifest().sequence());
  }
  std::erase_if(holders, [&](const auto& entry) { return entry.second != requests.size(); });
  if (holders.empty() || holders.rbegin()->first <= covered) return 0;
  sequence_ = sequence;
  return holders.rbegin()->first;
}

absl::StatusOr<std::optional<v1::Checkpoint>> JobRescue::Name(v1::Save& save) {
  std::optional<Listed> latest = run_.Find(kLatest).value_or(std::nullopt);
  if (latest && latest->summary.name() == save.name() && save.has_step() &&
      latest->summary.manifest().has_step() && latest->summary.manifest().step() == save.step()) {
    return std::move(latest->summary);
  }
  if (save.has_step()) step_ = save.step();
  TP_RETURN_IF_ERROR(CheckIsNewest());
  std::string stem = save.name().substr(0, 230);
  while (!IsUtf8(stem)) stem.pop_back();
  save.set_overwrite(false);
  for (int number = 1;; ++number) {
    TP_ASSIGN_OR_RETURN(const std::optional<Listed> found, run_.Find(save.name()));
    TP_ASSIGN_OR_RETURN(const bool exists, run_.storage().Exists(run_.Path(save.name())));
    if (!found && !exists) return std::nullopt;
    save.set_name(absl::StrCat(stem, "-rescued", number == 1 ? "" : absl::StrCat("-", number)));
  }
}

absl::Status JobRescue::Announce(std::string_view name, std::string_view attempt) const {
  TP_RETURN_IF_ERROR(Record().Announce(name, attempt));
  return CheckIsNewest();
}

void JobRescue::NoteOutcome(const absl::Status& status) const {
  // What is left is cleared by the next job.
  status.ok() ? Record().Close().IgnoreError() : Record().NoteFailure(status);
}

}  // namespace tiepoint
