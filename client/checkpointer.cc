#include "tiepoint/client/checkpointer.h"

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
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
#include "client/preemption/kept_snapshots.h"
#include "client/preemption/step_agreement.h"
#include "client/save/prepared_save.h"
#include "client/save/save_outcome.h"
#include "client/save/snapshot.h"
#include "client/session/session.h"
#include "client/session/stall_timer.h"

namespace tiepoint {

// The session belongs to the saving thread while an asynchronous save runs, and otherwise to the
// caller's.
class Checkpointer::Impl {
 public:
  Impl(Bootstrap bootstrap, std::unique_ptr<Session> session, const JobOptions& options)
      : rank_(options.rank),
        world_size_(options.world_size),
        retention_(std::move(bootstrap.retention)),
        timeout_(options.connect.timeout),
        server_(std::move(bootstrap.server)),
        backend_(MakeServerBackend(bootstrap.connection, options.connect, bootstrap.target,
                                   bootstrap.join.run())),
        run_(backend_),
        warn_(OncePerTopic(options.connect.on_warning)),
        session_(std::move(session)),
        may_assemble_(session_->CoordinatorHas(v1::CAPABILITY_ASSEMBLIES)) {}

  absl::Status StartPreemption(std::string_view target, const JobOptions& options) {
    TP_ASSIGN_OR_RETURN(steps_, StepAgreement::Start(*session_, options));
    if (!options.rescue) return absl::OkStatus();
    TP_ASSIGN_OR_RETURN(kept_, KeptSnapshots::Start(*session_, target, options));
    return absl::OkStatus();
  }

  bool InForkedChild() const { return getpid() != pid_; }
  const RunClient& run() const { return run_; }

  absl::StatusOr<Info> Save(std::string_view name, const State& state, const SaveOptions& options) {
    const Clock::time_point start = Clock::now();
    TP_RETURN_IF_ERROR(BeginCall(options.wait));
    const absl::StatusOr<PreparedSave> save = Declare(name, state, options);
    if (!save.ok()) Abandon(save.status());
    if (kept_ != nullptr) kept_->NoteSaving();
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
    absl::StatusOr<PreparedSave> save = Declare(name, state, options);
    if (!save.ok()) SkipSnapshot();
    absl::StatusOr<std::function<absl::Status()>> complete =
        save.ok() ? BeginCopy(*save, options) : save.status();
    const absl::Status earlier = ReportEarlierFailure(name, complete.status(), "has been started");
    if (!complete.ok()) {
      Abandon(complete.status());
      return earlier.ok() ? complete.status() : earlier;
    }
    steps_->NoteSave();
    const PendingSave pending;
    unreported_.emplace_back(name, pending);
    {
      const absl::MutexLock lock(mutex_);
      saving_ = true;
    }
    saver_ = std::thread(&Impl::SaveInBackground, this, *std::move(save), options.wait.timeout,
                         *std::move(complete), pending, absl::FromChrono(Clock::now() - start));
    TP_RETURN_IF_ERROR(earlier);
    return pending;
  }

  absl::Status TakeSnapshot(std::string_view name, const State& state, const SaveOptions& options) {
    TP_RETURN_IF_ERROR(CheckOpen());
    if (kept_ == nullptr) {
      return absl::FailedPreconditionError(
          "a snapshot needs the option `rescue`, without which nobody would commit it");
    }
    // The session may be the saving thread's.
    absl::StatusOr<PreparedSave> save =
        PreparedSave::Of(name, state, options, retention_, may_assemble_);
    if (save.ok()) return kept_->Take(*std::move(save), options);
    kept_->Skip();
    return save.status();
  }

  void SkipSnapshot() {
    if (CheckOpen().ok() && kept_ != nullptr) kept_->Skip();
  }

  void RequestRescue() { wants_rescue_ = true; }

  absl::StatusOr<bool> ShouldSave(int64_t step, const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(CheckOpen());
    return steps_->ShouldSave(step, wait);
  }

  StepAgreement& steps() const { return *steps_; }

  absl::Status WaitCopied(const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(CheckProcess());
    if (kept_ != nullptr) return kept_->AwaitCopies(wait);
    if (!saver_.joinable()) return absl::OkStatus();
    const absl::Notification& copied = unreported_.back().second.outcome_->copied;
    for (StallTimer timer(wait, timeout_); !copied.WaitForNotificationWithTimeout(kPollInterval);) {
      TP_RETURN_IF_ERROR(timer.CheckInterrupt());
    }
    return absl::OkStatus();
  }

  absl::Status Prepare(int64_t bytes, const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(CheckOpen());
    TP_RETURN_IF_ERROR(AwaitSaver(wait));
    return kept_ != nullptr ? kept_->Prepare(bytes) : snapshot_.Prepare(bytes);
  }

  absl::Status Wait(const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(CheckProcess());
    TP_RETURN_IF_ERROR(AwaitSaver(wait));
    return TakeFailure();
  }

  absl::StatusOr<std::optional<Info>> Latest(const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(BeginCall(wait));
    return FindLatestTogether(*session_, wait);
  }

  absl::StatusOr<Checkpoint> Open(std::string_view name, const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(BeginCall(wait));
    TP_ASSIGN_OR_RETURN(auto reader, OpenTogether(*session_, *backend_, name, wait));
    return Checkpoint(std::move(reader));
  }

  absl::StatusOr<Loaded> Load(const CheckpointReader& reader, const State& destination,
                              const LoadOptions& options) {
    TP_RETURN_IF_ERROR(BeginCall(options.wait));
    return LoadTogether(*session_, world_size_, reader, destination, options);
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
    wants_rescue_ |= !failure.ok();
    const bool is_unserved = steps_ != nullptr && steps_->has_unserved_stop();
    if (kept_ != nullptr) kept_->End(wants_rescue_ || is_unserved, wait);
    session_->Leave();
    session_.reset();
    snapshot_.Clear();
    for (StallTimer timer(wait, timeout_); server_ != nullptr && interrupted.ok() &&
                                           !server_->Deserted() && timer.Idle() < timer.timeout();
         interrupted = timer.CheckInterrupt()) {
      absl::SleepFor(absl::Milliseconds(2));
    }
    server_.reset();
    if (interrupted.ok() && !wants_rescue_) AwaitKeeper(is_unserved, wait);
    kept_.reset();
    if (steps_ != nullptr) steps_->Close();
    TP_RETURN_IF_ERROR(failure);
    return interrupted;
  }

 private:
  using Clock = std::chrono::steady_clock;

  absl::StatusOr<PreparedSave> Declare(std::string_view name, const State& state,
                                       const SaveOptions& options) {
    may_assemble_ = session_->CoordinatorHas(v1::CAPABILITY_ASSEMBLIES);
    return PreparedSave::Of(name, state, options, retention_, may_assemble_);
  }

  // Makes the copies that cannot wait, and returns what makes the others.
  absl::StatusOr<std::function<absl::Status()>> BeginCopy(PreparedSave& save,
                                                          const SaveOptions& options) {
    if (kept_ == nullptr) {
      TP_RETURN_IF_ERROR(snapshot_.Take(save.declaration.fragments));
      return [this, on_copied = options.on_copied] {
        absl::Status copied = snapshot_.Complete();
        if (on_copied) copied.Update(on_copied());
        return copied;
      };
    }
    const bool overlaps = KeptSnapshots::Overlaps(save, options);
    TP_ASSIGN_OR_RETURN(const KeptSnapshots::Begun begun, kept_->BeginForSave(save, options.wait));
    kept_->NoteSaving();
    if (overlaps)
      return std::bind_front(&KeptSnapshots::Complete, kept_.get(), begun, options.on_copied);
    // So that a kill right after the call finds it whole.
    return [copied = kept_->Complete(begun, nullptr)] { return copied; };
  }

  void NoteSaved(absl::StatusOr<Info>& result, absl::Duration blocked) {
    if (kept_ != nullptr) kept_->NoteSaved(result);
    if (!result.ok()) return steps_->NoteFailedSave();
    if (std::optional<Timings>& timings = result->timings) timings->blocked = blocked;
  }

  // The process may take its container, and so the keeper, down with it.
  void AwaitKeeper(bool has_unserved_stop, const WaitOptions& wait) {
    if (!has_unserved_stop) {
      // So that the run is left alone once the job has closed.
      if (kept_ != nullptr && rank_ == 0) kept_->keeper().AwaitOutcome(wait, kGrace).IgnoreError();
      return;
    }
    absl::Status rescued = kept_ != nullptr
                               ? kept_->keeper().AwaitOutcome(wait, wait.timeout.value_or(timeout_))
                               : absl::FailedPreconditionError("the option `rescue` is off");
    if (rescued.ok() && !kept_->has_unsaved_snapshot())
      rescued = absl::FailedPreconditionError("it has taken none since it last saved");
    if (rescued.ok()) return;
    warn_("stop", absl::StrCat("the job was asked to stop and has closed without a save, and no "
                               "snapshot is known to be committed: ",
                               rescued.message()));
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
    if (status.ok() && kept_ != nullptr) status = kept_->AwaitCopies(wait);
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
                        const std::function<absl::Status()>& complete, const PendingSave& pending,
                        absl::Duration blocked) {
    PendingSave::Outcome& outcome = *pending.outcome_;
    const absl::Status copied = complete();
    outcome.copied.Notify();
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
  const int rank_;
  const int world_size_;
  const v1::Retention retention_;
  const absl::Duration timeout_;
  std::unique_ptr<EmbeddedServer> server_;
  const std::shared_ptr<RunBackend> backend_;
  const RunClient run_;
  const WarningSink warn_;
  std::unique_ptr<Session> session_;  // null once closed
  bool may_assemble_;
  std::unique_ptr<StepAgreement> steps_;
  // With a rescue, the first takes the place of the second.
  std::unique_ptr<KeptSnapshots> kept_;
  tiepoint::Snapshot snapshot_;
  bool wants_rescue_ = false;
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
    // Its threads did not come along, and its connections are the parent's.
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

void Checkpointer::SkipSnapshot() { impl_->SkipSnapshot(); }

void Checkpointer::RequestRescue() { impl_->RequestRescue(); }

absl::StatusOr<bool> Checkpointer::ShouldSave(int64_t step, const WaitOptions& wait) {
  return impl_->ShouldSave(step, wait);
}

bool Checkpointer::ShouldStop() const { return impl_->steps().should_stop(); }

void Checkpointer::RequestStop() { impl_->steps().RequestStop(); }

absl::Status Checkpointer::WaitCopied(const WaitOptions& wait) { return impl_->WaitCopied(wait); }

absl::Status Checkpointer::Prepare(int64_t bytes, const WaitOptions& wait) {
  return impl_->Prepare(bytes, wait);
}

absl::Status Checkpointer::Wait(const WaitOptions& wait) { return impl_->Wait(wait); }

absl::StatusOr<std::optional<Info>> Checkpointer::Latest(const WaitOptions& wait) {
  return impl_->Latest(wait);
}

absl::StatusOr<Checkpoint> Checkpointer::Open(std::string_view name, const WaitOptions& wait) {
  return impl_->Open(name, wait);
}

absl::StatusOr<Loaded> Checkpointer::Load(const Checkpoint& checkpoint, const State& destination,
                                          const LoadOptions& options) {
  return impl_->Load(*checkpoint.reader_, destination, options);
}

absl::StatusOr<Loaded> Checkpointer::Load(std::string_view name, const State& destination,
                                          const LoadOptions& options) {
  TP_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Open(name, options.wait));
  return Load(checkpoint, destination, options);
}

void Checkpointer::Abandon(const absl::Status& cause) { impl_->Abandon(cause); }

const RunClient& Checkpointer::run() const { return impl_->run(); }

absl::Status Checkpointer::Close(const WaitOptions& wait) { return impl_->Close(wait); }

}  // namespace tiepoint
