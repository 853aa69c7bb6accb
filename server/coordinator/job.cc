#include "server/coordinator/job.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

// How far one rank can get ahead of another, by calls that fail.
constexpr size_t kMostOpenCalls = 4096;

absl::Status FailureOf(int rank, int world_size, const v1::Status& sent) {
  const absl::Status cause = FromProto(sent);
  if (cause.ok() || absl::IsCancelled(cause)) {
    return absl::AbortedError(absl::StrCat("rank ", rank, " was interrupted"));
  }
  return world_size == 1 ? cause : InContext(absl::StrCat("rank ", rank), cause);
}

v1::AttendResponse NewsOf(v1::EarlierRescue state) {
  v1::AttendResponse response;
  response.set_earlier_rescue(state);
  return response;
}

}  // namespace

Job::Job(const ServerOptions& options, const v1::Join& first,
         std::unique_ptr<CollectiveRunner> runner, std::shared_ptr<JobWarnings> warnings)
    : options_(options),
      run_(first.run()),
      world_size_(first.world_size()),
      warnings_(std::move(warnings)),
      pulse_(runner->pulse()),
      members_(options, first),
      thread_(&Job::RunCalls, this, std::move(runner)) {}

Job::~Job() { thread_.join(); }

std::optional<absl::Status> Job::Admit(const v1::Join& join,
                                       const std::shared_ptr<SessionOutbox>& outbox) {
  const absl::MutexLock lock(mutex_);
  const std::optional<absl::Status> admitted = members_.Admit(join, outbox);
  if (!admitted) return admitted;
  if (!admitted->ok()) {
    FailAll(*admitted);
    return admitted;
  }
  if (join.rank() == 0) warnings_->SetListener(outbox);
  if (!join.has_resume()) return admitted;
  Resume(join.resume(), join.rank());
  // The rank may have missed a change.
  outbox->Send(NewsOf(earlier_rescue_));
  return admitted;
}

void Job::Resume(const v1::Resume& resume, int rank) {
  members_.at(rank).skipped = resume.skipped();
  // An earlier coordinator may have given its verdict to only some of the ranks.
  if (resume.has_success()) CallAt(resume.success().number())->Adopt(resume.success());
  Pass(rank, resume.finished() + resume.skipped() + 1);
}

absl::Status Job::Receive(int rank, const SessionOutbox* stream, v1::AttendRequest request) {
  const absl::MutexLock lock(mutex_);
  Members::Member* member = members_.Find(rank, stream);
  if (member == nullptr) return absl::UnavailableError("the rank has left, or joined again");
  if (!stopped_.ok()) return absl::OkStatus();
  switch (request.request_case()) {
    case v1::AttendRequest::kUpload:
      TP_RETURN_IF_ERROR(members_.Append(*member, request.upload()));
      for (const auto& [number, call] : calls_) call->NoteUpload(rank);
      if (request.upload().ends_outline()) {
        // The outline counts towards the job's limit on declarations until the rank's next call.
        std::string outline = std::exchange(*member->upload.mutable_outline(), {});
        if (member->call != nullptr) member->call->TakeOutline(rank, std::move(outline));
      }
      return absl::OkStatus();
    case v1::AttendRequest::kProgress:
      for (const auto& [number, call] : calls_) call->NoteProgress();
      return absl::OkStatus();
    case v1::AttendRequest::kPulse:
      pulse_->Note(absl::Milliseconds(request.pulse().idle_ms()));
      return absl::OkStatus();
    case v1::AttendRequest::kArrive:
      return Arrive(rank, std::move(request));
    case v1::AttendRequest::kReport:
      if (member->call != nullptr) member->call->Report(rank, request.report());
      return absl::OkStatus();
    case v1::AttendRequest::kAbort:
      if (member->call != nullptr)
        member->call->Fail(FailureOf(rank, world_size_, request.abort()));
      return absl::OkStatus();
    case v1::AttendRequest::kLeave:
      if (member->call != nullptr) member->call->Fail(FailureOf(rank, world_size_, {}));
      first_to_leave_ = first_to_leave_.value_or(rank);
      for (const auto& [number, call] : calls_) call->FailWithout(rank);
      if (rank == 0) warnings_->SetListener(nullptr);
      members_.Leave(rank);
      CheckReductions();
      return absl::OkStatus();
    default:
      return absl::InvalidArgumentError("that message is out of place");
  }
}

const std::shared_ptr<Collective>& Job::CallAt(uint64_t number) {
  std::shared_ptr<Collective>& call = calls_[number];
  if (call == nullptr) {
    call = std::make_shared<Collective>(world_size_, number,
                                        [&options = options_, run = run_](SaveRecord record) {
                                          record.run = run;
                                          if (options.on_save) options.on_save(record);
                                        });
  }
  return call;
}

absl::Status Job::Arrive(int rank, v1::AttendRequest request) {
  Members::Member& member = members_.at(rank);
  Arrival arrival{member.outbox, request.call(), std::move(*request.mutable_arrive()), member.host};
  const bool is_save = arrival.request.has_save() || arrival.request.has_check();
  v1::Upload upload = members_.TakeUpload(member, is_save && !arrival.request.same_layout());
  if (is_save) {
    if (member.boxes == nullptr) return absl::InvalidArgumentError("no layout has been uploaded");
    arrival.boxes = member.boxes;
    arrival.values = std::move(*upload.mutable_values());
  } else if (arrival.request.purpose_case() == v1::Arrive::PURPOSE_NOT_SET) {
    return absl::UnimplementedError("this coordinator does not know that kind of call");
  }
  if (calls_.size() > kMostOpenCalls) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the ranks are more calls apart than the limit of ", kMostOpenCalls));
  }

  // A call that failed because this rank never made it must not put the rank out of step for good.
  uint64_t number = arrival.tag + member.skipped;
  for (; calls_.contains(number) && !calls_[number]->Fits(arrival.request); ++number)
    ++member.skipped;
  member.call = nullptr;
  if (draining_ && !calls_.contains(number)) return absl::OkStatus();
  const std::shared_ptr<Collective> call = member.call = CallAt(number);
  Pass(rank, number);

  if (arrival.request.has_failure()) {
    call->Fail(FailureOf(rank, world_size_, arrival.request.failure()));
    members_.LingerAfterFailure();
  }
  const bool completes = call->Arrive(rank, std::move(arrival));
  if (const absl::Status fault = members_.Fault(); !fault.ok()) call->Fail(fault);
  if (number < passed_) call->Fail(GaveUp());
  if (first_to_leave_) call->FailWithout(*first_to_leave_);
  if (!completes) return absl::OkStatus();

  ready_.push_back(call);
  // Every rank is here, so none will come to an earlier call.
  std::erase_if(calls_,
                [&](const auto& entry) { return entry.first < number && entry.second->decided(); });
  return absl::OkStatus();
}

void Job::Pass(int rank, uint64_t number) {
  if (number <= passed_) return;
  passed_ = number;
  first_to_pass_ = rank;
  for (const auto& [earlier, call] : calls_) {
    if (earlier < number) call->Fail(GaveUp());
  }
}

absl::Status Job::GaveUp() const {
  return absl::AbortedError(
      absl::StrCat("rank ", first_to_pass_, " gave this call up while it had no connection"));
}

void Job::Disconnect(int rank, const SessionOutbox* stream) {
  const absl::MutexLock lock(mutex_);
  if (members_.Find(rank, stream) == nullptr) return;
  if (rank == 0) warnings_->SetListener(nullptr);
  members_.Disconnect(rank);
}

void Job::FailAll(const absl::Status& cause) {
  for (const auto& [number, call] : calls_) call->Fail(cause);
}

bool Job::Attach(const v1::ReduceRequest::Hello& hello,
                 const std::shared_ptr<Reduction::RankOutbox>& outbox) {
  const absl::MutexLock lock(mutex_);
  if (ended_ || members_.deserted() || !members_.Knows(hello.job()) || hello.rank() < 0 ||
      hello.rank() >= world_size_) {
    return false;
  }
  Reduction& reduction = reductions_.try_emplace(hello.topic(), world_size_).first->second;
  reduction.Attach(hello.rank(), outbox, hello.last());
  return true;
}

void Job::Contribute(const v1::ReduceRequest::Hello& hello, const v1::Contribution& contribution) {
  const absl::MutexLock lock(mutex_);
  reductions_.at(hello.topic()).Add(hello.rank(), contribution);
  CheckReductions();
}

void Job::Detach(const v1::ReduceRequest::Hello& hello, const Reduction::RankOutbox* outbox) {
  const absl::MutexLock lock(mutex_);
  reductions_.at(hello.topic()).Detach(hello.rank(), outbox);
}

void Job::CheckReductions() {
  absl::Status fault = members_.Fault();
  if (first_to_leave_)
    fault.Update(absl::AbortedError(absl::StrCat("rank ", *first_to_leave_, " has left the job")));
  if (fault.ok()) return;
  for (auto& [topic, reduction] : reductions_) reduction.GiveUp(fault);
}

void Job::Tick(absl::Duration elapsed) {
  const absl::MutexLock lock(mutex_);
  for (const auto& [number, call] : calls_) {
    // Whoever joins after a deadline has passed is more likely of the next launch.
    if (call->Tick(elapsed)) members_.Seal();
  }
  if (!members_.Tick(elapsed)) return;
  FailAll(members_.Fault());
  CheckReductions();
}

void Job::Drain() {
  const absl::MutexLock lock(mutex_);
  draining_ = true;
}

void Job::Stop(const absl::Status& cause) {
  const absl::MutexLock lock(mutex_);
  stopped_ = cause;
  for (const auto& [number, call] : calls_) call->Drop(cause);
}

void Job::AwaitEnd() {
  const absl::MutexLock lock(mutex_, absl::Condition(&ended_));
  members_.CloseAll(stopped_);
}

bool Job::deserted() const {
  const absl::MutexLock lock(mutex_);
  return members_.deserted();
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

std::shared_ptr<Collective> Job::NextReady(CollectiveRunner& runner, bool& all_connected) {
  const auto has_news = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !ready_.empty() || !stopped_.ok() || members_.deserted() ||
           members_.all_connected() != all_connected;
  };
  for (std::string key;; runner.NoteAllConnected(key, all_connected)) {
    const absl::MutexLock lock(mutex_, absl::Condition(&has_news));
    key = members_.key();
    if (std::exchange(all_connected, members_.all_connected()) != members_.all_connected())
      continue;
    if (ready_.empty()) return nullptr;
    std::shared_ptr<Collective> call = std::move(ready_.front());
    ready_.pop_front();
    return call;
  }
}

// The runner waits for the storage, also when it is destroyed. The clock of all jobs needs the
// mutex, so that is never held meanwhile.
void Job::RunCalls(std::unique_ptr<CollectiveRunner> runner) {
  runner->TellEarlierRescuesBy([this](v1::EarlierRescue state) {
    const absl::MutexLock lock(mutex_);
    earlier_rescue_ = state;
    members_.SendToAll(NewsOf(state));
  });
  bool all_connected = false;
  while (const std::shared_ptr<Collective> call = NextReady(*runner, all_connected))
    runner->Run(*call);
  runner.reset();
  const absl::MutexLock lock(mutex_);
  ended_ = true;
  for (auto& [topic, reduction] : reductions_)
    reduction.CloseAll(absl::UnavailableError("the job has ended"));
}

}  // namespace tiepoint
