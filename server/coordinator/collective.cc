#include "server/coordinator/collective.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "google/protobuf/util/time_util.h"
#include "rpc/pace.h"
#include "shard/limits.h"
#include "store/format/manifest.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

constexpr absl::Duration kUsualSilence = absl::Seconds(5);
constexpr absl::Duration kBytesInterval = absl::Milliseconds(200);

v1::Verdict FailedVerdict(const absl::Status& cause) {
  v1::Verdict verdict;
  *verdict.mutable_status() = ToProto(cause);
  return verdict;
}

// A large job would have a thousand files to tell each of thousands of ranks. They need the list
// only for a checkpoint that is not stored yet.
void LeaveFilesOut(v1::Verdict& verdict) {
  if (verdict.has_offered_by() || verdict.checkpoint().manifest().files().empty()) return;
  v1::Checkpoint& checkpoint = *verdict.mutable_checkpoint();
  checkpoint.set_size(TotalSize(checkpoint.manifest()));
  checkpoint.mutable_manifest()->clear_files();
}

void SendTo(SessionOutbox& outbox, uint64_t tag, v1::AttendResponse response) {
  response.set_call(tag);
  outbox.Send(std::move(response));
}

template <typename Map>
std::vector<int> RanksNotIn(const Map& present, int world_size) {
  std::vector<int> ranks;
  for (int rank = 0; rank < world_size; ++rank) {
    if (!present.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

std::string PurposeOf(const v1::Arrive& request) {
  if (request.has_save()) return absl::StrCat("save ", Quote(request.save().name()));
  if (request.has_agree()) return Printable(request.agree().topic());
  if (request.has_rescue())
    return absl::StrCat("take stage ", request.rescue().stage(), " of a rescue");
  if (request.has_check())
    return absl::StrCat("check the snapshot ", Quote(request.check().name()));
  if (request.has_roll_back())
    return absl::StrCat("roll back to ", Quote(request.roll_back().name()));
  if (request.has_train()) return request.train() ? "begin training" : "end training";
  if (!request.has_resolve()) return "";
  if (request.resolve().allow_none()) return "look for the latest checkpoint";
  return absl::StrCat("open ", Quote(request.resolve().checkpoint().name()));
}

bool Collective::Arrive(int rank, Arrival arrival) {
  const absl::MutexLock lock(mutex_);
  const auto [entry, is_new] = waiters_.try_emplace(rank);
  Waiter& waiter = entry->second;
  waiter.outbox = arrival.outbox;
  waiter.tag = arrival.tag;
  if (purpose_.empty()) purpose_ = PurposeOf(arrival.request);
  if (verdict_) {
    Tell(rank, waiter, *verdict_);
  } else if (is_new) {
    if (arrival.request.has_save() && !save_name_) save_name_ = arrival.request.save().name();
    timeout_ = std::min(timeout_, absl::Milliseconds(arrival.request.timeout_ms()));
    stalled_ = absl::ZeroDuration();
    arrivals_[rank] = std::move(arrival);
  } else if (waiter.assignment) {
    SendTo(*waiter.outbox, waiter.tag, *waiter.assignment);
  }
  return is_new && std::ssize(waiters_) == world_size_;
}

void Collective::Report(int rank, const v1::Report& report) {
  const absl::MutexLock lock(mutex_);
  if (attempt_.empty() || report.attempt() != attempt_) return;
  if (reports_.try_emplace(rank, report.digests().begin(), report.digests().end()).second) {
    stalled_ = absl::ZeroDuration();
  }
  const v1::NanReport& nan = report.nan();
  for (size_t list = 0;
       const auto* found : {&nan.parameters(), &nan.optimizer_tensors(), &nan.infinite()}) {
    auto& names = nans_[list++];
    for (const v1::NanReport::Parameter& tensor : *found) {
      names.emplace(tensor.part(), tensor.name());
      if (names.size() > kMaxNanNames) names.erase(std::prev(names.end()));
    }
  }
}

v1::NanReport Collective::Nans() const {
  const absl::MutexLock lock(mutex_);
  v1::NanReport report;
  for (size_t list = 0;
       auto* found : {report.mutable_parameters(), report.mutable_optimizer_tensors(),
                      report.mutable_infinite()}) {
    for (const auto& [part, name] : nans_[list++]) {
      v1::NanReport::Parameter& tensor = *found->Add();
      tensor.set_part(part);
      tensor.set_name(name);
    }
  }
  return report;
}

void Collective::NoteProgress() {
  const absl::MutexLock lock(mutex_);
  stalled_ = absl::ZeroDuration();
}

void Collective::NoteUpload(int rank) {
  const absl::MutexLock lock(mutex_);
  if (!waiters_.contains(rank) || outlines_awaited_.contains(rank)) stalled_ = absl::ZeroDuration();
}

void Collective::TakeOutline(int rank, std::string outline) {
  const absl::MutexLock lock(mutex_);
  if (verdict_ || outlines_awaited_.erase(rank) == 0) return;
  waiters_[rank].assignment.reset();
  outlines_[rank] = std::move(outline);
}

absl::StatusOr<std::map<int, std::string>> Collective::FetchOutlines(std::set<int> ranks) {
  const absl::MutexLock lock(mutex_);
  if (verdict_) return FromProto(verdict_->status());
  outlines_awaited_ = std::move(ranks);
  for (const int rank : outlines_awaited_) {
    Waiter& waiter = waiters_[rank];
    waiter.assignment.emplace().set_wants_outline(true);
    SendTo(*waiter.outbox, waiter.tag, *waiter.assignment);
  }
  const auto settled = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return verdict_ || outlines_awaited_.empty();
  };
  mutex_.Await(absl::Condition(&settled));
  std::map<int, std::string> outlines = std::exchange(outlines_, {});
  if (verdict_) return FromProto(verdict_->status());
  return outlines;
}

void Collective::Adopt(const v1::Verdict& verdict) {
  const absl::MutexLock lock(mutex_);
  if (!started_) Decide(verdict);
}

void Collective::Fail(const absl::Status& cause) {
  const absl::MutexLock lock(mutex_);
  FailLocked(cause);
}

void Collective::FailWithout(int rank) {
  const absl::MutexLock lock(mutex_);
  if (verdict_ || waiters_.contains(rank)) return;
  // Give the error that the deadline would give, without waiting for the deadline.
  FailLocked(absl::DeadlineExceededError(
      absl::StrCat(FormatRanks(AwaitedRanks()), " did not come to ", purpose_, ", and rank ", rank,
                   " has left the job; every rank must make the same calls")));
}

void Collective::FailLocked(const absl::Status& cause) {
  if (phase_ != v1::SaveProgress::PHASE_COMMITTING) Decide(FailedVerdict(cause));
}

void Collective::Drop(const absl::Status& cause) {
  const absl::MutexLock lock(mutex_);
  silenced_ = !verdict_ && phase_ != v1::SaveProgress::PHASE_COMMITTING;
  FailLocked(cause);
}

absl::Status Collective::Finish(v1::Verdict verdict, std::vector<std::string> host_messages) {
  const absl::MutexLock lock(mutex_);
  if (!verdict_) host_messages_ = std::move(host_messages);
  Decide(std::move(verdict));
  return FromProto(verdict_->status());
}

void Collective::Tell(int rank, const Waiter& waiter, const v1::Verdict& verdict) const {
  v1::AttendResponse response;
  *response.mutable_verdict() = verdict;
  if (!host_messages_.empty()) response.mutable_verdict()->set_host_message(host_messages_[rank]);
  SendTo(*waiter.outbox, waiter.tag, std::move(response));
}

void Collective::Decide(v1::Verdict verdict) {
  if (verdict_) return;
  LeaveFilesOut(verdict);
  verdict.set_number(number_);
  const absl::Status status = FromProto(verdict.status());
  if (save_name_ && !started_ && !status.ok()) {
    on_unstarted_({.name = *save_name_,
                   .world_size = world_size_,
                   .status = status,
                   .waiting = absl::Now() - start_});
  }
  for (auto& [rank, waiter] : waiters_) {
    if (!silenced_) Tell(rank, waiter, verdict);
    waiter.assignment.reset();
  }
  if (scheduler_ && !status.ok()) scheduler_->Cancel(status);
  verdict_ = std::move(verdict);
  scheduler_.reset();
  arrivals_.clear();
}

bool Collective::Tick(absl::Duration elapsed) {
  const absl::MutexLock lock(mutex_);
  if (verdict_) return false;
  stalled_ += elapsed;
  since_bytes_told_ += elapsed;
  if (scheduler_ && scheduler_->bytes_written() != bytes_done_) {
    bytes_done_ = scheduler_->bytes_written();
    stalled_ = absl::ZeroDuration();
    if (since_bytes_told_ > kBytesInterval && waiters_.contains(0)) {
      since_bytes_told_ = absl::ZeroDuration();
      v1::AttendResponse response;
      response.mutable_progress()->set_bytes_done(bytes_done_);
      response.mutable_progress()->set_bytes_total(bytes_total_);
      SendTo(*waiters_[0].outbox, waiters_[0].tag, std::move(response));
    }
  }
  if (stalled_ > timeout_) {
    Decide(committed_ ? *committed_ : FailedVerdict(TimeoutError()));
    return !committed_;
  }
  silent_ += elapsed;
  if (silent_ > IntervalAmong(world_size_, kUsualSilence, timeout_)) {
    silent_ = absl::ZeroDuration();
    v1::AttendResponse response;
    response.mutable_progress();
    for (const auto& [rank, waiter] : waiters_) SendTo(*waiter.outbox, waiter.tag, response);
  }
  return false;
}

std::vector<int> Collective::AwaitedRanks() const {
  if (phase_ == v1::SaveProgress::PHASE_DECLARING && outlines_awaited_.empty())
    return RanksNotIn(waiters_, world_size_);
  if (phase_ != v1::SaveProgress::PHASE_STREAMING)
    return {outlines_awaited_.begin(), outlines_awaited_.end()};
  if (scheduler_ && scheduler_->bytes_written() < bytes_total_) return scheduler_->AwaitedRanks();
  return RanksNotIn(reports_, world_size_);
}

absl::Status Collective::TimeoutError() const {
  const std::string waited = absl::StrCat("waited ", absl::FormatDuration(timeout_), " for ");
  const absl::Status fault =
      scheduler_ && storage_fault_.ok() ? scheduler_->storage_fault() : storage_fault_;
  const std::string cause = fault.ok() ? "" : absl::StrCat(": ", fault.message());
  if (phase_ == v1::SaveProgress::PHASE_COMMITTING) {
    return OutcomeUnknownError(absl::StrCat(waited, "the storage to finish the commit of ",
                                            purpose_, "; list the run to see whether it did",
                                            cause));
  }
  const std::vector<int> ranks = AwaitedRanks();
  if (ranks.empty()) {
    std::string_view awaited = "the storage";
    if (phase_ == v1::SaveProgress::PHASE_WAITING_FOR_MEMORY)
      awaited = "other saves to free memory (see --memory)";
    if (phase_ == v1::SaveProgress::PHASE_WAITING_FOR_WRITERS)
      awaited = "a writer to join (see --writer-of)";
    return absl::DeadlineExceededError(
        absl::StrCat(waited, awaited, " in order to ", purpose_, cause));
  }
  const bool declaring = phase_ == v1::SaveProgress::PHASE_DECLARING;
  return absl::DeadlineExceededError(absl::StrCat(waited, declaring ? "" : "data from ",
                                                  FormatRanks(ranks), " of ", world_size_, " to ",
                                                  purpose_));
}

bool Collective::decided() const {
  const absl::MutexLock lock(mutex_);
  return verdict_.has_value();
}

bool Collective::Fits(const v1::Arrive& request) const {
  const absl::MutexLock lock(mutex_);
  return !verdict_ || purpose_.empty() || request.has_failure() || PurposeOf(request) == purpose_;
}

std::optional<v1::SaveProgress> Collective::Progress() const {
  const absl::MutexLock lock(mutex_);
  if (verdict_ || !save_name_) return std::nullopt;
  v1::SaveProgress progress;
  progress.set_name(*save_name_);
  progress.set_world_size(world_size_);
  progress.set_phase(phase_);
  *progress.mutable_start_time() =
      google::protobuf::util::TimeUtil::MicrosecondsToTimestamp(absl::ToUnixMicros(start_));
  progress.set_bytes_done(scheduler_ ? scheduler_->bytes_written() : 0);
  progress.set_bytes_total(bytes_total_);
  for (const int rank : AwaitedRanks()) progress.add_missing_ranks(rank);
  return progress;
}

std::vector<Arrival> Collective::TakeArrivals() {
  const absl::MutexLock lock(mutex_);
  started_ = !verdict_;
  std::vector<Arrival> arrivals;
  for (auto& [rank, arrival] : std::exchange(arrivals_, {})) arrivals.push_back(std::move(arrival));
  return arrivals;
}

absl::Status Collective::Enter(Phase phase) {
  const absl::MutexLock lock(mutex_);
  if (verdict_) return FromProto(verdict_->status());
  if (std::exchange(phase_, phase) != phase) stalled_ = absl::ZeroDuration();
  return absl::OkStatus();
}

void Collective::Watch(std::string attempt, std::shared_ptr<WriteScheduler> scheduler,
                       int64_t total_bytes) {
  const absl::MutexLock lock(mutex_);
  if (verdict_ && scheduler) scheduler->Cancel(FromProto(verdict_->status()));
  if (verdict_) return;
  attempt_ = std::move(attempt);
  scheduler_ = std::move(scheduler);
  bytes_total_ = total_bytes;
  reports_.clear();
  for (auto& [rank, waiter] : waiters_) waiter.assignment.reset();
}

void Collective::Assign(int rank, v1::Assignment assignment) {
  const absl::MutexLock lock(mutex_);
  if (verdict_) return;
  assignment.set_number(number_);
  Waiter& waiter = waiters_[rank];
  *waiter.assignment.emplace().mutable_assignment() = std::move(assignment);
  SendTo(*waiter.outbox, waiter.tag, *waiter.assignment);
}

void Collective::VoidAttempt() {
  const absl::MutexLock lock(mutex_);
  if (verdict_) return;
  // It is the storage that is waited for now, and no rank.
  phase_ = v1::SaveProgress::PHASE_PLANNING;
  stalled_ = absl::ZeroDuration();
  for (auto& [rank, waiter] : waiters_) {
    waiter.assignment.emplace().set_void_attempt(attempt_);
    SendTo(*waiter.outbox, waiter.tag, *waiter.assignment);
  }
}

void Collective::NoteStorageTry(const absl::Status& status) {
  const absl::MutexLock lock(mutex_);
  storage_fault_ = status;
  if (status.ok()) stalled_ = absl::ZeroDuration();
}

void Collective::NoteCommitted(const v1::Checkpoint& checkpoint) {
  const absl::MutexLock lock(mutex_);
  *committed_.emplace().mutable_checkpoint() = checkpoint;
}

absl::Duration Collective::timeout() const {
  const absl::MutexLock lock(mutex_);
  return timeout_;
}

absl::StatusOr<std::vector<std::vector<uint64_t>>> Collective::AwaitReports() {
  const auto settled = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return verdict_ || std::ssize(reports_) == world_size_;
  };
  const absl::MutexLock lock(mutex_, absl::Condition(&settled));
  if (verdict_) return FromProto(verdict_->status());
  std::vector<std::vector<uint64_t>> reports;
  reports.reserve(reports_.size());
  for (auto& [rank, digests] : reports_) reports.push_back(std::move(digests));
  return reports;
}

}  // namespace tiepoint
