#include "server/coordinator/coordinator.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "rpc/process_setup.h"
#include "rpc/protocol.h"
#include "server/access.h"
#include "shard/limits.h"

namespace tiepoint {
namespace {

// Deadlines count ticks. So neither a step of the clock nor a pause of this process expires one.
constexpr absl::Duration kTick = absl::Milliseconds(50);

absl::Status Stopping() { return absl::UnavailableError("the coordinator is shutting down"); }

}  // namespace

Coordinator::Coordinator(const ServerOptions& options, RunCache& runs, WriterRegistry& registry)
    : options_(options), runs_(runs), registry_(registry), clock_([this] { KeepTime(); }) {}

void Coordinator::Drain() {
  const absl::MutexLock lock(mutex_);
  draining_ = true;
  for (const auto& [key, job] : jobs_) job->Drain();
}

void Coordinator::Stop() {
  {
    const absl::MutexLock lock(mutex_);
    if (std::exchange(stopping_, true)) return;
  }
  clock_.join();
  const absl::MutexLock lock(mutex_);
  for (const auto& [key, job] : jobs_) job->Stop(Stopping());
  registry_.Stop();
  for (const auto& [key, job] : jobs_) job->AwaitEnd();
}

void Coordinator::KeepTime() {
  const absl::MutexLock lock(mutex_);
  while (!mutex_.AwaitWithTimeout(absl::Condition(&stopping_), kTick)) {
    for (const auto& [key, job] : jobs_) job->Tick(kTick);
    registry_.Tick(kTick);
    std::erase_if(jobs_, [](const auto& entry) { return entry.second->ended(); });
  }
}

absl::StatusOr<std::shared_ptr<Job>> Coordinator::Join(
    const v1::Join& join, bool may_save, const std::shared_ptr<SessionOutbox>& outbox) {
  if (join.world_size() < 1 || join.world_size() > kMaxWorldSize) {
    return absl::InvalidArgumentError(absl::StrCat("the world size is ", join.world_size(),
                                                   " and must be from 1 to ", kMaxWorldSize));
  }
  if (join.rank() < 0 || join.rank() >= join.world_size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no rank ", join.rank(), " in a world of ", join.world_size()));
  }
  TP_ASSIGN_OR_RETURN(Catalogue run, runs_.Open(join.run()));

  constexpr size_t kLongestId = 1024;
  if (std::max({join.job_id().size(), join.host().size(), join.resume().job().size(),
                join.stands_in_for().size()}) > kLongestId) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the job id is longer than the limit of ", kLongestId, " bytes"));
  }
  const std::tuple key(join.run(), join.job_id(), may_save);

  const absl::MutexLock lock(mutex_);
  if (stopping_) return Stopping();
  for (auto [entry, end] = jobs_.equal_range(key); entry != end; ++entry) {
    if (const std::optional<absl::Status> admitted = entry->second->Admit(join, outbox)) {
      TP_RETURN_IF_ERROR(*admitted);
      return entry->second;
    }
  }
  // Rank 0 starts a new server for each launch, so such a server never resumes another's job.
  if (options_.root_is_run && join.has_resume())
    return absl::AbortedError("this rank's job has ended, and rank 0 serves another");
  if (draining_) return Stopping();
  if (std::ssize(jobs_) >= options_.max_jobs) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the limit of ", options_.max_jobs, " jobs has been reached"));
  }
  TP_RETURN_IF_ERROR(AllowConnectionsFrom(join.world_size(), options_.writes));
  auto warnings = std::make_shared<JobWarnings>(/*always_log=*/!options_.root_is_run);
  run = run.WithWarnings(OncePerTopic(std::bind_front(&JobWarnings::Show, warnings)))
            .WithEvents(std::bind_front(&JobWarnings::Log, warnings));
  auto job = std::make_shared<Job>(options_, join,
                                   std::make_unique<CollectiveRunner>(
                                       options_, registry_, saves_, std::move(run), join, may_save),
                                   std::move(warnings));
  jobs_.emplace(key, job);
  TP_RETURN_IF_ERROR(
      job->Admit(join, outbox).value_or(absl::InternalError("a new job took no rank")));
  return job;
}

bool Coordinator::Deserted() const {
  const absl::MutexLock lock(mutex_);
  return std::ranges::all_of(jobs_, [](const auto& entry) { return entry.second->deserted(); });
}

std::vector<v1::SaveProgress> Coordinator::Saves() const {
  const absl::MutexLock lock(mutex_);
  std::vector<v1::SaveProgress> saves;
  for (const auto& [key, job] : jobs_) std::ranges::move(job->Saves(), std::back_inserter(saves));
  return saves;
}

Coordinator::ReduceStream::~ReduceStream() {
  if (job_ != nullptr) job_->Detach(hello_, outbox_.get());
}

absl::Status Coordinator::ReduceStream::Receive(v1::ReduceRequest request) {
  if (job_ != nullptr) {
    job_->Contribute(hello_, request.contribution());
    return absl::OkStatus();
  }
  hello_ = request.hello();
  if (!request.has_hello() || !v1::ReduceRequest::Topic_IsValid(hello_.topic()))
    return absl::InvalidArgumentError("the first message must be a Hello with a known topic");
  const absl::MutexLock lock(coordinator_.mutex_);
  for (auto [entry, end] =
           coordinator_.jobs_.equal_range({hello_.run(), hello_.job_id(), may_save_});
       entry != end; ++entry) {
    if (!entry->second->Attach(hello_, outbox_)) continue;
    job_ = entry->second;
    return absl::OkStatus();
  }
  // After a restart, this stream may be back before the rank's other one.
  return absl::UnavailableError("the rank is in no job here");
}

Coordinator::Stream::~Stream() {
  if (job_ != nullptr) job_->Disconnect(rank_, outbox_.get());
}

absl::Status Coordinator::Stream::Receive(v1::AttendRequest request) {
  if (!may_save_ && request.has_upload()) return absl::OkStatus();
  if (const v1::Arrive& call = request.arrive();
      !may_save_ && (call.has_save() || call.has_check() || call.has_roll_back())) {
    *request.mutable_arrive()->mutable_failure() = ToProto(ReadOnlyError());
  }
  if (job_ != nullptr) return job_->Receive(rank_, outbox_.get(), std::move(request));
  if (!request.has_join()) return absl::InvalidArgumentError("the first message must be a Join");
  TP_RETURN_IF_ERROR(CheckProtocol(request.join().protocol(), "this rank", "its coordinator"));
  rank_ = request.join().rank();
  if (const absl::Status& unfit = coordinator_.options_.unfit;
      !unfit.ok() && may_save_ && rank_ == 0 && !request.join().has_resume()) {
    v1::AttendResponse response;
    response.set_warning(
        absl::StrCat("the daemon found at its start that saves would fail: ", unfit.message()));
    outbox_->Send(std::move(response));
  }
  TP_ASSIGN_OR_RETURN(job_, coordinator_.Join(request.join(), may_save_, outbox_));
  return absl::OkStatus();
}

}  // namespace tiepoint
