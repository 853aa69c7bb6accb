#include "server/job.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "shard/errors.h"
#include "shard/limits.h"
#include "shard/status_macros.h"
#include "shard/status_proto.h"

namespace tiepoint {
namespace {

// A job that all have left waits for latecomers, to tell them why. Under an id that a restart may
// use again it waits only briefly, and only if there is something to tell.
constexpr absl::Duration kPatienceIfUnique = absl::Minutes(10);
constexpr absl::Duration kPatienceAfterFailure = absl::Seconds(3);

absl::Status FailureOf(int rank, int world_size, const v1::Status& sent) {
  const absl::Status cause = FromProto(sent);
  if (cause.ok() || absl::IsCancelled(cause)) {
    return absl::AbortedError(absl::StrCat("rank ", rank, " was interrupted"));
  }
  return world_size == 1 ? cause : InContext(absl::StrCat("rank ", rank), cause);
}

}  // namespace

Job::Job(const v1::Join& first, std::unique_ptr<CallRunner> runner)
    : run_(first.run()),
      world_size_(first.world_size()),
      id_is_unique_(first.id_is_unique()),
      expected_joins_(world_size_),
      patience_(id_is_unique_ ? kPatienceIfUnique : absl::ZeroDuration()),
      thread_(&Job::RunCalls, this, std::move(runner)) {}

Job::~Job() { thread_.join(); }

std::optional<absl::Status> Job::Admit(const v1::Join& join,
                                       std::shared_ptr<SessionOutbox> outbox) {
  const absl::MutexLock lock(mutex_);
  const auto earlier = members_.find(join.rank());
  const bool is_twin = earlier != members_.end() && earlier->second.outbox != nullptr;
  // A rank that comes back after it has gone is of the next launch.
  if (earlier != members_.end() && !is_twin) sealed_ = true;
  if (sealed_) return std::nullopt;

  expected_joins_ = std::max(expected_joins_, join.world_size());
  sealed_ = ++joins_ >= expected_joins_;
  if (is_twin) {
    Break(absl::InvalidArgumentError(
        absl::StrCat("rank ", join.rank(),
                     " was given twice in one job; give each process its own "
                     "rank, and each launch its own job id")));
  } else if (join.world_size() != world_size_) {
    Break(absl::InvalidArgumentError(absl::StrCat(
        "the ranks disagree on the world size: rank ", join.rank(), " says ", join.world_size(),
        " and rank ", members_.begin()->first, " says ", world_size_)));
  }
  Member& member = members_[join.rank()];
  if (!broken_.ok()) {
    patience_ = std::max(patience_, kPatienceAfterFailure);
    return broken_;
  }
  member.outbox = std::move(outbox);
  ++connected_;
  return absl::OkStatus();
}

absl::Status Job::Receive(int rank, v1::AttendRequest request) {
  const absl::MutexLock lock(mutex_);
  Member& member = members_.at(rank);
  if (member.outbox == nullptr) return absl::FailedPreconditionError("the rank has left the job");
  switch (request.request_case()) {
    case v1::AttendRequest::kUpload:
      member.upload.mutable_layout()->append(request.upload().layout());
      member.upload.mutable_values()->append(request.upload().values());
      if (std::ssize(member.upload.layout()) + std::ssize(member.upload.values()) >
          kMaxDeclarationBytes) {
        return absl::ResourceExhaustedError(absl::StrCat(
            "the declaration is longer than the limit of ", kMaxDeclarationBytes, " bytes"));
      }
      [[fallthrough]];
    case v1::AttendRequest::kProgress:
      for (const auto& [number, call] : calls_) call->NoteProgress();
      return absl::OkStatus();
    case v1::AttendRequest::kArrive:
      return Arrive(rank, std::move(request));
    case v1::AttendRequest::kReport:
      if (member.call == nullptr) break;
      member.call->Report(rank,
                          {request.report().digests().begin(), request.report().digests().end()});
      return absl::OkStatus();
    case v1::AttendRequest::kAbort:
      if (member.call == nullptr) break;
      member.call->Fail(FailureOf(rank, world_size_, request.abort()));
      return absl::OkStatus();
    case v1::AttendRequest::kLeave:
      if (member.call != nullptr) member.call->Fail(FailureOf(rank, world_size_, {}));
      first_to_leave_ = first_to_leave_.value_or(rank);
      for (const auto& [number, call] : calls_) call->FailWithout(rank);
      Depart(rank);
      return absl::OkStatus();
    default:
      break;
  }
  return absl::InvalidArgumentError("that message is out of place");
}

absl::Status Job::Arrive(int rank, v1::AttendRequest request) {
  Member& member = members_.at(rank);
  Arrival arrival{member.outbox, request.call(), std::move(*request.mutable_arrive())};
  v1::Upload upload = std::exchange(member.upload, {});
  if (arrival.request.has_save()) {
    if (!arrival.request.save().same_layout()) {
      member.layout = std::make_shared<std::string>(std::move(*upload.mutable_layout()));
    }
    if (member.layout == nullptr) return absl::InvalidArgumentError("no layout has been uploaded");
    arrival.layout = member.layout;
    arrival.values = std::move(*upload.mutable_values());
  } else if (arrival.request.purpose_case() == v1::Arrive::PURPOSE_NOT_SET) {
    return absl::UnimplementedError("this coordinator does not know that kind of call");
  }

  // A call that failed because this rank never made it must not put the rank out of step for good.
  std::shared_ptr<Call> call;
  while (call == nullptr || !call->Fits(arrival.request)) {
    std::shared_ptr<Call>& next = calls_[member.next_call++];
    if (next == nullptr) next = std::make_shared<Call>(world_size_);
    call = next;
  }
  member.call = call;
  if (arrival.request.has_failure()) {
    call->Fail(FailureOf(rank, world_size_, arrival.request.failure()));
    patience_ = std::max(patience_, kPatienceAfterFailure);
  }
  call->Arrive(rank, std::move(arrival));
  if (!broken_.ok()) call->Fail(broken_);
  if (first_to_leave_) call->FailWithout(*first_to_leave_);
  if (!call->complete()) return absl::OkStatus();

  ready_.push_back(call);
  // Every rank is here, so none will come to an earlier call.
  std::erase_if(calls_, [&](const auto& entry) {
    return entry.first < member.next_call && entry.second->decided();
  });
  return absl::OkStatus();
}

void Job::Disconnect(int rank) {
  const absl::MutexLock lock(mutex_);
  if (members_.at(rank).outbox == nullptr) return;
  Break(absl::AbortedError(absl::StrCat(
      "rank ", rank, " has died or lost its connection, so this job cannot go on; restart it")));
  Depart(rank);
}

void Job::Depart(int rank) {
  std::exchange(members_.at(rank), {}).outbox->Close(absl::OkStatus());
  if (--connected_ == 0 && patience_ <= absl::ZeroDuration()) sealed_ = true;
}

void Job::Break(const absl::Status& cause) {
  broken_.Update(cause);
  for (const auto& [number, call] : calls_) call->Fail(broken_);
}

void Job::Tick(absl::Duration elapsed) {
  const absl::MutexLock lock(mutex_);
  for (const auto& [number, call] : calls_) {
    // Whoever joins after a deadline has passed is more likely of the next launch.
    if (call->Tick(elapsed)) sealed_ = true;
  }
  if (connected_ == 0 && (patience_ -= elapsed) <= absl::ZeroDuration()) sealed_ = true;
}

void Job::Stop(const absl::Status& cause) {
  const absl::MutexLock lock(mutex_);
  Break(cause);
  stopped_ = true;
}

void Job::AwaitEnd() const { const absl::MutexLock lock(mutex_, absl::Condition(&ended_)); }

bool Job::deserted() const {
  const absl::MutexLock lock(mutex_);
  return sealed_ && connected_ == 0;
}

bool Job::ended() const {
  const absl::MutexLock lock(mutex_);
  return ended_;
}

std::vector<v1::SaveProgress> Job::Saves() const {
  const absl::MutexLock lock(mutex_);
  std::vector<v1::SaveProgress> saves;
  for (const auto& [number, call] : calls_) {
    if (std::optional<v1::SaveProgress> progress = call->Progress()) {
      saves.emplace_back(*std::move(progress)).set_run(run_);
    }
  }
  return saves;
}

void Job::RunCalls(std::unique_ptr<CallRunner> runner) {
  const auto has_news = [&] { return !ready_.empty() || stopped_ || (sealed_ && connected_ == 0); };
  const absl::MutexLock lock(mutex_);
  for (mutex_.Await(absl::Condition(&has_news)); !ready_.empty();
       mutex_.Await(absl::Condition(&has_news))) {
    const std::shared_ptr<Call> call = std::move(ready_.front());
    ready_.pop_front();
    mutex_.unlock();
    runner->Run(*call);
    mutex_.lock();
  }
  runner.reset();
  ended_ = true;
}

}  // namespace tiepoint
