#include "server/call.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "google/protobuf/util/time_util.h"
#include "shard/errors.h"
#include "shard/status_macros.h"
#include "shard/status_proto.h"
#include "shard/text.h"

namespace tiepoint {
namespace {

constexpr absl::Duration kLongestSilence = absl::Seconds(5);

v1::Verdict FailedVerdict(const absl::Status& cause) {
  v1::Verdict verdict;
  *verdict.mutable_status() = ToProto(cause);
  return verdict;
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
  if (!request.has_resolve()) return "";
  if (request.resolve().allow_none()) return "look for the latest checkpoint";
  return absl::StrCat("open ", Quote(request.resolve().name()));
}

void Call::Arrive(int rank, Arrival arrival) {
  const absl::MutexLock lock(mutex_);
  waiters_[rank] = {arrival.outbox, arrival.tag};
  if (purpose_.empty()) purpose_ = PurposeOf(arrival.request);
  if (verdict_) {
    v1::AttendResponse response;
    *response.mutable_verdict() = *verdict_;
    return SendTo(*arrival.outbox, arrival.tag, std::move(response));
  }
  if (arrival.request.has_save() && !save_name_) save_name_ = arrival.request.save().name();
  timeout_ = std::min(timeout_, absl::Milliseconds(arrival.request.timeout_ms()));
  stalled_ = absl::ZeroDuration();
  arrivals_[rank] = std::move(arrival);
}

void Call::Report(int rank, std::vector<uint64_t> digests) {
  const absl::MutexLock lock(mutex_);
  if (reports_.try_emplace(rank, std::move(digests)).second) stalled_ = absl::ZeroDuration();
}

void Call::NoteProgress() {
  const absl::MutexLock lock(mutex_);
  stalled_ = absl::ZeroDuration();
}

void Call::Fail(const absl::Status& cause) {
  const absl::MutexLock lock(mutex_);
  FailLocked(cause);
}

void Call::FailWithout(int rank) {
  const absl::MutexLock lock(mutex_);
  if (verdict_ || waiters_.contains(rank)) return;
  // The deadline's error, without the wait for it.
  FailLocked(absl::DeadlineExceededError(
      absl::StrCat(FormatRanks(AwaitedRanks()), " did not come to ", purpose_, ", and rank ", rank,
                   " has left the job; every rank must make the same calls")));
}

void Call::FailLocked(const absl::Status& cause) {
  if (phase_ != v1::SaveProgress::PHASE_COMMITTING) Decide(FailedVerdict(cause));
}

void Call::Finish(v1::Verdict verdict) {
  const absl::MutexLock lock(mutex_);
  Decide(std::move(verdict));
}

void Call::Decide(v1::Verdict verdict) {
  if (verdict_) return;
  v1::AttendResponse response;
  *response.mutable_verdict() = verdict;
  for (const auto& [rank, waiter] : waiters_) SendTo(*waiter.outbox, waiter.tag, response);
  if (const absl::Status status = FromProto(verdict.status()); transfer_ && !status.ok()) {
    transfer_->Cancel(status);
  }
  verdict_ = std::move(verdict);
  transfer_.reset();
  arrivals_.clear();
}

bool Call::Tick(absl::Duration elapsed) {
  const absl::MutexLock lock(mutex_);
  if (verdict_) return false;
  stalled_ += elapsed;
  if (transfer_ && transfer_->bytes_written() != bytes_done_) {
    bytes_done_ = transfer_->bytes_written();
    stalled_ = absl::ZeroDuration();
  }
  if (stalled_ > timeout_) {
    Decide(FailedVerdict(TimeoutError()));
    return true;
  }
  if ((silent_ += elapsed) > std::min(timeout_ / 4, kLongestSilence)) {
    silent_ = absl::ZeroDuration();
    v1::AttendResponse response;
    response.mutable_progress();
    for (const auto& [rank, waiter] : waiters_) SendTo(*waiter.outbox, waiter.tag, response);
  }
  return false;
}

std::vector<int> Call::AwaitedRanks() const {
  if (phase_ == v1::SaveProgress::PHASE_DECLARING) return RanksNotIn(waiters_, world_size_);
  if (phase_ != v1::SaveProgress::PHASE_STREAMING || transfer_ == nullptr) return {};
  if (transfer_->bytes_written() < bytes_total_) return transfer_->AwaitedRanks();
  return RanksNotIn(reports_, world_size_);
}

absl::Status Call::TimeoutError() const {
  const std::string waited = absl::StrCat("waited ", absl::FormatDuration(timeout_), " for ");
  if (phase_ == v1::SaveProgress::PHASE_COMMITTING) {
    return OutcomeUnknownError(absl::StrCat(waited, "the storage to finish the commit of ",
                                            purpose_, "; list the run to see whether it did"));
  }
  const std::vector<int> ranks = AwaitedRanks();
  if (ranks.empty()) {
    const bool for_memory = phase_ == v1::SaveProgress::PHASE_WAITING_FOR_MEMORY;
    return absl::DeadlineExceededError(absl::StrCat(
        waited, for_memory ? "other saves to free memory (see --memory)" : "the storage",
        " in order to ", purpose_));
  }
  const bool declaring = phase_ == v1::SaveProgress::PHASE_DECLARING;
  return absl::DeadlineExceededError(absl::StrCat(waited, declaring ? "" : "data from ",
                                                  FormatRanks(ranks), " of ", world_size_, " to ",
                                                  purpose_));
}

bool Call::complete() const {
  const absl::MutexLock lock(mutex_);
  return std::ssize(waiters_) == world_size_;
}

bool Call::decided() const {
  const absl::MutexLock lock(mutex_);
  return verdict_.has_value();
}

bool Call::Fits(const v1::Arrive& request) const {
  const absl::MutexLock lock(mutex_);
  return !verdict_ || purpose_.empty() || request.has_failure() || PurposeOf(request) == purpose_;
}

std::optional<v1::SaveProgress> Call::Progress() const {
  const absl::MutexLock lock(mutex_);
  if (verdict_ || !save_name_) return std::nullopt;
  v1::SaveProgress progress;
  progress.set_name(*save_name_);
  progress.set_world_size(world_size_);
  progress.set_phase(phase_);
  *progress.mutable_start_time() =
      google::protobuf::util::TimeUtil::MicrosecondsToTimestamp(absl::ToUnixMicros(start_));
  progress.set_bytes_done(transfer_ ? transfer_->bytes_written() : 0);
  progress.set_bytes_total(bytes_total_);
  for (const int rank : AwaitedRanks()) progress.add_missing_ranks(rank);
  return progress;
}

std::vector<Arrival> Call::TakeArrivals() {
  const absl::MutexLock lock(mutex_);
  std::vector<Arrival> arrivals;
  for (auto& [rank, arrival] : std::exchange(arrivals_, {})) arrivals.push_back(std::move(arrival));
  return arrivals;
}

absl::Status Call::Enter(Phase phase) {
  const absl::MutexLock lock(mutex_);
  if (verdict_) return FromProto(verdict_->status());
  if (std::exchange(phase_, phase) != phase) stalled_ = absl::ZeroDuration();
  return absl::OkStatus();
}

void Call::Watch(std::shared_ptr<Transfer> transfer, int64_t total_bytes) {
  const absl::MutexLock lock(mutex_);
  if (verdict_) return transfer->Cancel(FromProto(verdict_->status()));
  transfer_ = std::move(transfer);
  bytes_total_ = total_bytes;
}

void Call::Assign(int rank, v1::Assignment assignment) {
  const absl::MutexLock lock(mutex_);
  if (verdict_) return;
  v1::AttendResponse response;
  *response.mutable_assignment() = std::move(assignment);
  SendTo(*waiters_[rank].outbox, waiters_[rank].tag, std::move(response));
}

absl::StatusOr<std::vector<std::vector<uint64_t>>> Call::AwaitReports() {
  const auto settled = [&] { return verdict_ || std::ssize(reports_) == world_size_; };
  const absl::MutexLock lock(mutex_, absl::Condition(&settled));
  if (verdict_) return FromProto(verdict_->status());
  std::vector<std::vector<uint64_t>> reports;
  reports.reserve(reports_.size());
  for (auto& [rank, digests] : reports_) reports.push_back(std::move(digests));
  return reports;
}

}  // namespace tiepoint
