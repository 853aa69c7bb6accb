#include "client/preemption/step_agreement.h"

#include <unistd.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "base/status_macros.h"
#include "base/text.h"
#include "tiepoint/v1/keeper.pb.h"
#include "wrapper/reports.h"

namespace tiepoint {

absl::StatusOr<std::unique_ptr<StepAgreement>> StepAgreement::Start(Session& session,
                                                                    const JobOptions& options) {
  if (options.save_every_steps < 0 || options.save_every_time <= absl::ZeroDuration())
    return absl::InvalidArgumentError("the time or the steps between saves must be positive");
  TP_ASSIGN_OR_RETURN(auto signals, StopSignals::Install(options.stop_on));
  std::unique_ptr<StepAgreement> agreement(new StepAgreement(session, options, std::move(signals)));
  if (!options.stop_on.empty() || options.save_every_time < absl::InfiniteDuration()) {
    agreement->Connect();
  }
  return agreement;
}

StepAgreement::StepAgreement(Session& session, const JobOptions& options,
                             std::unique_ptr<StopSignals> signals)
    : place_(session.Place()),
      every_steps_(options.save_every_steps),
      every_time_(options.rank == 0 ? options.save_every_time : absl::InfiniteDuration()),
      notice_(options.stop_on.empty() ? 0 : options.stop_on.front()),
      trainer_(options.rank == 0 ? session.shared_trainer() : nullptr),
      signals_(std::move(signals)) {
  ReportOpened(notice_);
}

absl::Status StepAgreement::StopOn(const std::vector<int>& numbers) {
  TP_ASSIGN_OR_RETURN(auto signals, StopSignals::Install(numbers));
  // Report the opening before the closing, so that a wrapper never takes the rank for closed.
  const int notice = numbers.empty() ? 0 : numbers.front();
  ReportOpened(notice);
  ReportClosed(std::exchange(notice_, notice), v1::END_UNSPECIFIED);
  if (stream_ == nullptr) Connect();
  const absl::MutexLock lock(mutex_);
  if (signals_->received()) requested_ = true;
  signals_ = std::move(signals);
  return absl::OkStatus();
}

void StepAgreement::Connect() {
  stream_ = std::make_unique<ReduceStream>(place_, v1::ReduceRequest::TOPIC_STEP,
                                           [this](ReduceStream& stream) {
                                             const absl::MutexLock lock(mutex_);
                                             Advance(stream);
                                           });
}

bool StepAgreement::Noticed() const {
  return requested_ || (signals_ != nullptr && signals_->received());
}

void StepAgreement::TakeResult(ReduceStream& stream) {
  if (!holding_) return;
  const auto result = stream.ResultOf(round_);
  if (!result) return;
  holding_ = false;
  if (result->ok()) {
    chosen_[(*result)->highest() + 1] |= (*result)->flags() != 0;
    stop_agreed_ |= (*result)->flags() != 0;
  } else {
    // A rank has gone, and no save can succeed unless it comes back.
    next_try_ = Clock::now() + std::chrono::seconds(1);
  }
}

void StepAgreement::Advance(ReduceStream& stream) {
  TakeResult(stream);
  if (holding_) return;
  const Clock::time_point now = Clock::now();
  const bool stops = Noticed() && !stop_agreed_;
  const bool is_unsafe = trainer_ != nullptr && !has_made_up_for_loss_ &&
                         trainer_->earlier_rescue == v1::EARLIER_RESCUE_LOST;
  const bool is_due =
      chosen_.empty() && (is_unsafe || absl::FromChrono(now - last_save_) >= every_time_);
  // A round cannot succeed without this rank, so any round that has ended without it was given up.
  const uint64_t next = std::max(round_, stream.ended()) + 1;
  const uint64_t asked = stream.asked();
  if (asked < next && (!(stops || is_due) || now < next_try_)) return;
  round_ = std::max(next, asked);
  holding_ = true;
  has_made_up_for_loss_ |= is_unsafe;
  v1::Contribution contribution;
  contribution.set_round(round_);
  contribution.set_value(calls_);
  contribution.set_flags(stops ? 1 : 0);
  contribution.set_urgent(true);
  stream.Contribute(contribution);
  TakeResult(stream);
}

absl::StatusOr<bool> StepAgreement::ShouldSave(int64_t step, const WaitOptions& wait) {
  const bool is_regular = every_steps_ > 0 && step % every_steps_ == 0;
  if (stream_ == nullptr) Connect();
  const absl::MutexLock lock(mutex_);
  absl::Status status;
  for (Advance(*stream_); holding_ && status.ok(); TakeResult(*stream_)) {
    const uint64_t round = round_;
    mutex_.unlock();
    status = stream_->Await(round, wait);
    mutex_.lock();
  }
  bool is_chosen = false;
  for (++calls_; !chosen_.empty() && chosen_.begin()->first <= calls_;
       chosen_.erase(chosen_.begin())) {
    is_chosen = true;
    if (chosen_.begin()->second && !should_stop_.exchange(true)) ReportStopping();
  }
  if (!status.ok()) return InContext("cannot agree on a step to save at", status);
  if (is_chosen || is_regular) last_save_ = Clock::now();
  return is_chosen || is_regular;
}

void StepAgreement::NoteSave() {
  const absl::MutexLock lock(mutex_);
  last_save_ = Clock::now();
  saved_since_stop_ = Noticed() || stop_agreed_;
}

void StepAgreement::NoteFailedSave() {
  const absl::MutexLock lock(mutex_);
  saved_since_stop_ = false;
}

bool StepAgreement::has_unserved_stop() const {
  const absl::MutexLock lock(mutex_);
  return (Noticed() || stop_agreed_) && !saved_since_stop_;
}

void StepAgreement::Close() {
  stream_.reset();
  const absl::MutexLock lock(mutex_);
  const v1::End stopped =
      signals_->received(getppid()) ? v1::END_STOPPED_BY_LAUNCHER : v1::END_STOPPED;
  const v1::End end = saved_since_stop_ ? stopped : v1::END_UNSAVED;
  ReportClosed(notice_, should_stop_ ? end : v1::END_UNSPECIFIED);
  signals_.reset();
}

}  // namespace tiepoint
