#include "tiepoint/client/checkpointer.h"

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/warnings.h"
#include "client/collective.h"
#include "client/embedded/bootstrap.h"
#include "client/preemption/step_agreement.h"
#include "client/save/prepared_save.h"
#include "client/save/save_outcome.h"
#include "client/session/session.h"
#include "client/session/stall_timer.h"
#include "snapshot/keeper_custody.h"
#include "snapshot/snapshots.h"

namespace tiepoint {

// The session belongs to the saving thread while an asynchronous save runs, and otherwise to the
// caller's.
class Checkpointer::Impl {
 public:
  Impl(Bootstrap bootstrap, std::unique_ptr<Session> session, const JobOptions& options)
      : rescues_(options.rescue),
        world_size_(options.world_size),
        timeout_(options.connect.timeout),
        transport_(options.connect.transport),
        server_(std::move(bootstrap.server)),
        backend_(MakeServerBackend(bootstrap.connection, options.connect, bootstrap.target,
                                   bootstrap.join.run())),
        run_(backend_),
        warn_(OncePerTopic(options.connect.on_warning)),
        session_(std::move(session)) {
    *of_job_.mutable_retention() = std::move(bootstrap.retention);
  }

  absl::Status StartPreemption(std::string_view target, const JobOptions& options) {
    TP_ASSIGN_OR_RETURN(steps_, StepAgreement::Start(*session_, options));
    if (options.with_parity && !options.rescue)
      return absl::InvalidArgumentError("the option `with_parity` needs `rescue`");
    if (!options.rescue) return absl::OkStatus();
    TP_ASSIGN_OR_RETURN(auto custody, MakeKeeperCustody(*session_, target, options,
                                                        std::bind_front(&Impl::Check, this)));
    snapshots_.emplace(std::move(custody), warn_);
    return absl::OkStatus();
  }

  bool InForkedChild() const { return getpid() != pid_; }
  const RunClient& run() const { return run_; }

  absl::StatusOr<Info> Save(std::string_view name, const State& state, const SaveOptions& options) {
    const Clock::time_point start = Clock::now();
    TP_RETURN_IF_ERROR(BeginCall(options.wait));
    const absl::StatusOr<PreparedSave> save = Declare(name, state, options);
    save.ok() ? custody().NoteSaving(state, *save) : Abandon(save.status());
    absl::StatusOr<Info> result = save.ok() ? save->Run(*session_, options.wait) : save.status();
    if (result.ok()) steps_->NoteSave();
    NoteSaved(result, absl::FromChrono(Clock::now() - start));
    TP_RETURN_IF_ERROR(ReportEarlierFailure(name, result.status(), "was committed"));
    return result;
  }

  absl::StatusOr<PendingSave> SaveAsync(std::string_view name, const State& state,
                                        const SaveOptions& options) {
    const Clock::time_point start = Clock::now();
    if (const absl::Status begun = BeginCall(options.wait); !begun.ok()) {
      SkipSnapshot();
      return begun;
    }
    absl::StatusOr<PreparedSave> save = DeclareSnapshot(name, state, options);
    if (absl::Status free = save.ok() ? CheckNameIsFree(save->request) : absl::OkStatus();
        !free.ok())
      save = free;
    const absl::StatusOr<Snapshots::Copied> copied =
        Take(state, save, Custody::Use::kSave, options);
    const absl::Status earlier = ReportEarlierFailure(name, copied.status(), "has been started");
    if (!copied.ok()) {
      // The save's snapshot may have been begun, so the custody must hear of the failure.
      custody().NoteSaved(copied.status());
      Abandon(copied.status());
      return earlier.ok() ? copied.status() : earlier;
    }
    steps_->NoteSave();
    const PendingSave pending;
    unreported_.emplace_back(name, pending);
    {
      const absl::MutexLock lock(mutex_);
      saving_ = true;
    }
    saver_ = std::thread(&Impl::SaveInBackground, this, *std::move(save), options.wait.timeout,
                         *copied, pending, absl::FromChrono(Clock::now() - start));
    TP_RETURN_IF_ERROR(earlier);
    return pending;
  }

  absl::StatusOr<bool> IsReadyForSnapshot(const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(CheckOpen());
    session_->trainer().NoteStep();
    TP_RETURN_IF_ERROR(snapshots_->AwaitCopies(wait));
    TP_ASSIGN_OR_RETURN(const bool is_ready, custody().IsReady(wait));
    has_skipped_last_ = !is_ready;
    return is_ready;
  }

  absl::Status TakeSnapshot(std::string_view name, const State& state, const SaveOptions& options) {
    if (const absl::StatusOr<bool> is_ready = IsReadyForSnapshot(options.wait);
        !is_ready.value_or(false)) {
      SkipSnapshot();
      return is_ready.status();
    }
    absl::StatusOr<PreparedSave> save = DeclareSnapshot(name, state, options);
    return Take(state, save, Custody::Use::kRescue, options).status();
  }

  void SkipSnapshot() {
    if (CheckOpen().ok()) snapshots_->Skip();
  }
  void RequestRescue() { has_failed_ = true; }
  absl::StatusOr<bool> ShouldSave(int64_t step, const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(CheckOpen());
    session_->trainer().NoteStep();
    return steps_->ShouldSave(step, wait);
  }
  absl::Status StopOn(const std::vector<int>& signals) {
    TP_RETURN_IF_ERROR(CheckOpen());
    return steps_->StopOn(signals);
  }
  StepAgreement& steps() const { return *steps_; }

  absl::Status WaitCopied(const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(CheckProcess());
    return snapshots_ ? snapshots_->AwaitCopies(wait) : absl::OkStatus();
  }

  absl::Status Prepare(int64_t bytes, const WaitOptions& wait,
                       std::shared_ptr<DeviceCopier> copier) {
    TP_RETURN_IF_ERROR(CheckOpen());
    TP_RETURN_IF_ERROR(AwaitSaver(wait));
    TP_RETURN_IF_ERROR(snapshots_->AwaitCopies(wait));
    return custody().Prepare(bytes, std::move(copier));
  }

  absl::Status Wait(const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(CheckProcess());
    TP_RETURN_IF_ERROR(AwaitSaver(wait));
    return TakeFailure();
  }

  absl::Status SetTraining(bool trains, const std::optional<Info>& resumes_from,
                           const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(BeginCall(wait));
    TP_RETURN_IF_ERROR(SetTrainingTogether(*session_, trains, wait));
    of_job_.clear_resumes_from();
    if (resumes_from)
      *of_job_.mutable_resumes_from() = ReferenceTo(resumes_from->name, resumes_from->id);
    return absl::OkStatus();
  }

  absl::StatusOr<Info> RollBack(const CheckpointRef& target, const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(BeginCall(wait));
    TP_ASSIGN_OR_RETURN(Info latest, RollBackTogether(*session_, target, wait));
    // The rollback has voided this job's snapshots. Noting that spares the keepers a futile rescue,
    // and Close a warning.
    custody().NoteLoaded({}, /*voids=*/true);
    return latest;
  }

  absl::StatusOr<std::map<int, std::string>> Gather(std::string_view topic, std::string_view own,
                                                    const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(BeginCall(wait));
    return GatherTogether(*session_, topic, own, wait);
  }

  absl::StatusOr<std::optional<Info>> Latest(bool with_state, bool in_memory,
                                             const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(BeginCall(wait));
    return FindLatestTogether(*session_, with_state, in_memory, wait);
  }

  absl::Status AwaitEarlierRescue(const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(CheckOpen());
    return session_->AwaitEarlierRescue(wait);
  }

  absl::StatusOr<Checkpoint> Open(const CheckpointRef& wanted, bool in_memory,
                                  const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(BeginCall(wait));
    TP_ASSIGN_OR_RETURN(auto reader,
                        OpenTogether(*session_, *backend_, wanted,
                                     in_memory ? std::optional(transport_) : std::nullopt, wait));
    has_opened_memory_ |= reader->info().in_memory;
    return Checkpoint(std::move(reader));
  }

  absl::StatusOr<Loaded> Load(const CheckpointReader& reader, const State& destination,
                              const LoadOptions& options) {
    TP_RETURN_IF_ERROR(BeginCall(options.wait));
    TP_ASSIGN_OR_RETURN(Loaded loaded,
                        LoadTogether(*session_, world_size_, reader, destination, options));
    custody().NoteLoaded(destination, options.voids_snapshot);
    return loaded;
  }

  void Abandon(const absl::Status& cause) {
    if (InForkedChild() || session_ == nullptr) return;
    const absl::MutexLock lock(mutex_);
    if (saving_) {
      owed_.push_back(cause);
    } else {
      session_->Abandon(cause);
    }
  }

  absl::Status Close(const WaitOptions& wait) {
    if (InForkedChild() || session_ == nullptr) return absl::OkStatus();
    absl::Status interrupted = AwaitSaver(wait);
    if (!interrupted.ok()) {
      unreported_.back().second.Cancel();
      AwaitSaver({}).IgnoreError();
    }
    const absl::Status failure = TakeFailure();
    snapshots_->AwaitCopies({}).IgnoreError();
    // Code that runs after Close may expect the loaded snapshot's folder, so wait for its commit.
    if (has_opened_memory_ && !has_failed_ && interrupted.ok())
      interrupted = session_->AwaitEarlierRescue(wait);
    custody().End({has_failed_ || !failure.ok() ? kGrace : wait.timeout, wait.interrupted});
    session_->Leave();
    session_.reset();
    for (StallTimer timer(wait, timeout_); server_ != nullptr && interrupted.ok() &&
                                           !server_->Deserted() && timer.Idle() < timer.timeout();
         interrupted = timer.CheckInterrupt()) {
      absl::SleepFor(absl::Milliseconds(2));
    }
    server_.reset();
    // A failed job leaves the wait for its rescue to the wrapper. The launcher can then start the
    // next job, which loads the snapshot from memory.
    const bool leaves = has_failed_ && custody().IsAwaitedByWrapper() && !steps_->should_stop();
    if (interrupted.ok() && !leaves) AwaitRescue(wait);
    if (has_skipped_last_ && !has_failed_) {
      warn_("skipped",
            "the job's last snapshot was skipped, as its keepers were busy, so the next job will "
            "repeat that step; save the last step");
    }
    snapshots_.reset();
    if (steps_ != nullptr) steps_->Close();
    TP_RETURN_IF_ERROR(failure);
    return interrupted;
  }

 private:
  using Clock = std::chrono::steady_clock;

  Custody& custody() { return snapshots_->custody(); }

  absl::StatusOr<PreparedSave> Declare(std::string_view name, const State& state,
                                       const SaveOptions& options) {
    has_skipped_last_ = false;
    of_job_.set_term(session_->trainer().term);
    return PreparedSave::Of(name, state, options, of_job_);
  }

  // A snapshot that keepers may commit needs the job's term. The job has no term yet if another
  // trainer held the run when the job started, and the job has made no call since.
  absl::StatusOr<PreparedSave> DeclareSnapshot(std::string_view name, const State& state,
                                               const SaveOptions& options) {
    if (rescues_ && session_->trainer().term == 0)
      TP_RETURN_IF_ERROR(SetTraining(true, std::nullopt, options.wait));
    return Declare(name, state, options);
  }

  absl::StatusOr<Snapshots::Copied> Take(const State& state, absl::StatusOr<PreparedSave>& save,
                                         Custody::Use use, const SaveOptions& options) {
    if (save.ok()) return snapshots_->Take(state, *save, use, options);
    snapshots_->Skip();
    return save.status();
  }

  // Refuses a taken name now, as an asynchronous save would report that a whole interval late.
  // Other failures are ignored here, since the save itself meets them again.
  absl::Status CheckNameIsFree(const v1::Save& save) const {
    // This save first rolls the run back, which may free the name.
    if (save.has_resumes_from()) return absl::OkStatus();
    const absl::Status status = backend_->CheckSaveName(save);
    const bool is_refused = absl::IsAlreadyExists(status) || absl::IsFailedPrecondition(status);
    return is_refused && KindOf(status) == ErrorKind::kNone ? status : absl::OkStatus();
  }

  absl::Status Check(v1::Arrive arrive, const Declaration& declaration, const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(BeginCall(wait));
    return session_->Call(std::move(arrive), declaration, wait).status();
  }

  void NoteSaved(absl::StatusOr<Info>& result, absl::Duration blocked) {
    custody().NoteSaved(result);
    if (!result.ok()) return steps_->NoteFailedSave();
    if (std::optional<Timings>& timings = result->timings) timings->blocked = blocked;
  }

  void AwaitRescue(const WaitOptions& wait) {
    const absl::StatusOr<bool> rescued = custody().AwaitRescue(wait);
    if (!rescued.ok()) {
      warn_("rescue", absl::StrCat("the job's last snapshot is not known to be committed: ",
                                   rescued.status().message()));
    } else if (*rescued) {
      steps_->NoteSave();
    } else if (steps_ != nullptr && steps_->has_unserved_stop()) {
      warn_("stop",
            "the job was asked to stop and has closed without a save, and no snapshot was left to "
            "commit");
    }
  }

  absl::Status CheckProcess() const {
    if (!InForkedChild()) return absl::OkStatus();
    return absl::FailedPreconditionError("a Checkpointer cannot be used in a forked child");
  }

  absl::Status CheckOpen() const {
    TP_RETURN_IF_ERROR(CheckProcess());
    if (session_ != nullptr) return absl::OkStatus();
    return absl::FailedPreconditionError("the Checkpointer has been closed");
  }

  // Takes the session for a collective call. If that fails, the call fails on the other ranks too.
  absl::Status BeginCall(const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(CheckOpen());
    absl::Status status = CheckTimeout(wait.timeout.value_or(timeout_));
    if (status.ok()) status = AwaitSaver(wait);
    if (status.ok()) status = snapshots_->AwaitCopies(wait);
    if (!status.ok()) Abandon(status);
    return status;
  }

  // The save has a deadline of its own, so only an interrupt ends this wait early.
  absl::Status AwaitSaver(const WaitOptions& wait) {
    if (!saver_.joinable()) return absl::OkStatus();
    for (StallTimer timer(wait, timeout_); !unreported_.back().second.Done(kPollInterval);) {
      TP_RETURN_IF_ERROR(timer.CheckInterrupt());
    }
    saver_.join();
    return absl::OkStatus();
  }

  void SaveInBackground(PreparedSave save, std::optional<absl::Duration> timeout,
                        const Snapshots::Copied& copy, const PendingSave& pending,
                        absl::Duration blocked) {
    PendingSave::Outcome& outcome = *pending.outcome_;
    const absl::Status& copied = copy.get();
    if (copied.ok()) {
      outcome.result = save.Run(*session_, {timeout, [&] { return outcome.cancelled.load(); }});
    } else {
      session_->Abandon(copied);
      outcome.result = copied;
    }
    NoteSaved(outcome.result, blocked);
    save = {};  // Lets go of the memory's owners before anyone is told.
    {
      const absl::MutexLock lock(mutex_);
      for (const absl::Status& cause : std::exchange(owed_, {})) session_->Abandon(cause);
      saving_ = false;
    }
    outcome.done.Notify();
  }

  // The first failure of an asynchronous save that nobody has seen. None may be running.
  absl::Status TakeFailure() {
    while (!unreported_.empty()) {
      const auto [name, pending] = std::move(unreported_.front());
      unreported_.pop_front();
      const PendingSave::Outcome& outcome = *pending.outcome_;
      if (outcome.collected || outcome.result.ok()) continue;
      return InContext(absl::StrCat("the asynchronous save of ", Quote(name), " failed"),
                       outcome.result.status());
    }
    return absl::OkStatus();
  }

  absl::Status ReportEarlierFailure(std::string_view name, const absl::Status& own,
                                    std::string_view success) {
    return InContext(absl::StrCat("the save of ", Quote(name), " ",
                                  own.ok() ? success : absl::StrCat("failed (", own.message(), ")"),
                                  ", and before it"),
                     TakeFailure());
  }

  const pid_t pid_ = getpid();
  const bool rescues_;
  const int world_size_;
  const absl::Duration timeout_;
  const Transport transport_;
  std::unique_ptr<EmbeddedServer> server_;
  const std::shared_ptr<RunBackend> backend_;
  const RunClient run_;
  const WarningSink warn_;
  std::unique_ptr<Session> session_;  // null once closed
  v1::Save of_job_;                   // what all its saves have in common
  std::unique_ptr<StepAgreement> steps_;
  std::optional<Snapshots> snapshots_{std::in_place, MakePrivateCustody(), warn_};  // until closed
  bool has_failed_ = false;
  bool has_opened_memory_ = false;
  bool has_skipped_last_ = false;  // the last snapshot was skipped, and no save has followed

  std::thread saver_;
  // Asynchronous saves by name, oldest first. One that is running is the last.
  std::deque<std::pair<std::string, PendingSave>> unreported_;

  absl::Mutex mutex_;
  bool saving_ ABSL_GUARDED_BY(mutex_) = false;
  // Calls that were abandoned while the saving thread had the session.
  std::vector<absl::Status> owed_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<std::unique_ptr<Checkpointer>> Checkpointer::Join(std::string_view target,
                                                                 const JobOptions& options) {
  TP_ASSIGN_OR_RETURN(Bootstrap bootstrap, Bootstrap::Connect(target, options));
  TP_ASSIGN_OR_RETURN(auto session, bootstrap.Join(options));
  std::unique_ptr<Checkpointer> joined(
      new Checkpointer(std::make_unique<Impl>(std::move(bootstrap), std::move(session), options)));
  const absl::Status started = joined->impl_->StartPreemption(target, options);
  if (started.ok()) return joined;
  joined->Close({.timeout = kGrace}).IgnoreError();
  return started;
}

Checkpointer::Checkpointer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Checkpointer::~Checkpointer() {
  if (impl_->InForkedChild()) {
    // A forked child leaks the Impl: the threads did not come along, and the connections are the
    // parent's.
    [[maybe_unused]] const Impl* abandoned = impl_.release();
    return;
  }
  if (std::uncaught_exceptions() > 0) RequestRescue();
  if (const absl::Status status = Close(); !status.ok()) LOG(ERROR) << status.message();
}

absl::StatusOr<Info> Checkpointer::Save(std::string_view name, const State& state,
                                        const SaveOptions& options) {
  return impl_->Save(name, state, options);
}

absl::StatusOr<PendingSave> Checkpointer::SaveAsync(std::string_view name, const State& state,
                                                    const SaveOptions& options) {
  return impl_->SaveAsync(name, state, options);
}

absl::Status Checkpointer::Snapshot(std::string_view name, const State& state,
                                    const SaveOptions& options) {
  return impl_->TakeSnapshot(name, state, options);
}

absl::StatusOr<bool> Checkpointer::IsReadyForSnapshot(const WaitOptions& wait) {
  return impl_->IsReadyForSnapshot(wait);
}

void Checkpointer::SkipSnapshot() { impl_->SkipSnapshot(); }

void Checkpointer::RequestRescue() { impl_->RequestRescue(); }

absl::StatusOr<bool> Checkpointer::ShouldSave(int64_t step, const WaitOptions& wait) {
  return impl_->ShouldSave(step, wait);
}

bool Checkpointer::ShouldStop() const { return impl_->steps().should_stop(); }

void Checkpointer::RequestStop() { impl_->steps().RequestStop(); }

absl::Status Checkpointer::StopOn(const std::vector<int>& signals) {
  return impl_->StopOn(signals);
}

absl::Status Checkpointer::WaitCopied(const WaitOptions& wait) { return impl_->WaitCopied(wait); }

absl::Status Checkpointer::Prepare(int64_t bytes, const WaitOptions& wait,
                                   std::shared_ptr<DeviceCopier> copier) {
  return impl_->Prepare(bytes, wait, std::move(copier));
}

absl::Status Checkpointer::Wait(const WaitOptions& wait) { return impl_->Wait(wait); }

absl::Status Checkpointer::BeginTraining(const std::optional<Info>& resumes_from,
                                         const WaitOptions& wait) {
  return impl_->SetTraining(true, resumes_from, wait);
}

absl::Status Checkpointer::EndTraining(const WaitOptions& wait) {
  return impl_->SetTraining(false, std::nullopt, wait);
}

absl::StatusOr<Info> Checkpointer::RollBack(const CheckpointRef& checkpoint,
                                            const WaitOptions& wait) {
  return impl_->RollBack(checkpoint, wait);
}

absl::StatusOr<std::map<int, std::string>> Checkpointer::Gather(std::string_view topic,
                                                                std::string_view own,
                                                                const WaitOptions& wait) {
  return impl_->Gather(topic, own, wait);
}

absl::StatusOr<std::optional<Info>> Checkpointer::Latest(const WaitOptions& wait) {
  return impl_->Latest(/*with_state=*/false, /*in_memory=*/false, wait);
}

absl::StatusOr<std::optional<Info>> Checkpointer::LatestWithState(const WaitOptions& wait) {
  return impl_->Latest(/*with_state=*/true, /*in_memory=*/false, wait);
}

absl::StatusOr<std::optional<Info>> Checkpointer::LatestInMemory(bool with_state,
                                                                 const WaitOptions& wait) {
  return impl_->Latest(with_state, /*in_memory=*/true, wait);
}

absl::Status Checkpointer::AwaitEarlierRescue(const WaitOptions& wait) {
  return impl_->AwaitEarlierRescue(wait);
}

absl::StatusOr<Checkpoint> Checkpointer::Open(const CheckpointRef& checkpoint,
                                              const WaitOptions& wait) {
  return impl_->Open(checkpoint, /*in_memory=*/true, wait);
}

absl::StatusOr<Checkpoint> Checkpointer::OpenCommitted(const CheckpointRef& checkpoint,
                                                       const WaitOptions& wait) {
  return impl_->Open(checkpoint, /*in_memory=*/false, wait);
}

absl::StatusOr<Loaded> Checkpointer::Load(const Checkpoint& checkpoint, const State& destination,
                                          const LoadOptions& options) {
  return impl_->Load(*checkpoint.reader_, destination, options);
}

absl::StatusOr<Loaded> Checkpointer::Load(const CheckpointRef& checkpoint, const State& destination,
                                          const LoadOptions& options) {
  TP_ASSIGN_OR_RETURN(const Checkpoint opened, Open(checkpoint, options.wait));
  absl::StatusOr<Loaded> loaded = Load(opened, destination, options);
  if (!opened.info().in_memory || !absl::IsDataLoss(loaded.status())) return loaded;
  const absl::StatusOr<Checkpoint> committed = OpenCommitted(checkpoint, options.wait);
  // The destination is partly filled. Report the loss, as kNotFound would pass for a new run.
  if (absl::IsNotFound(committed.status())) return loaded;
  TP_RETURN_IF_ERROR(committed.status());
  return Load(*committed, destination, options);
}

void Checkpointer::Abandon(const absl::Status& cause) { impl_->Abandon(cause); }

const RunClient& Checkpointer::run() const { return impl_->run(); }

absl::Status Checkpointer::Close(const WaitOptions& wait) { return impl_->Close(wait); }

}  // namespace tiepoint
