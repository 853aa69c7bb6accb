#include "client/checkpointer.h"

#include <unistd.h>

#include <cstdint>
#include <deque>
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
#include "client/collective.h"
#include "client/embedded/bootstrap.h"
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
      : world_size_(options.world_size),
        retention_(std::move(bootstrap.retention)),
        timeout_(options.connect.timeout),
        server_(std::move(bootstrap.server)),
        backend_(MakeServerBackend(bootstrap.connection, options.connect, bootstrap.target,
                                   bootstrap.join.run())),
        run_(backend_),
        session_(std::move(session)) {}

  bool InForkedChild() const { return getpid() != pid_; }
  const RunClient& run() const { return run_; }

  absl::StatusOr<Info> Save(std::string_view name, const State& state, const SaveOptions& options) {
    TP_RETURN_IF_ERROR(BeginCall(options.wait));
    const absl::StatusOr<PreparedSave> save =
        PreparedSave::Of(name, state, options, retention_, *session_);
    if (!save.ok()) Abandon(save.status());
    absl::StatusOr<Info> result = save.ok() ? save->Run(*session_, options.wait) : save.status();
    TP_RETURN_IF_ERROR(ReportEarlierFailure(name, result.status(), "was committed"));
    return result;
  }

  absl::StatusOr<PendingSave> SaveAsync(std::string_view name, const State& state,
                                        const SaveOptions& options) {
    TP_RETURN_IF_ERROR(BeginCall(options.wait));
    absl::StatusOr<PreparedSave> save =
        PreparedSave::Of(name, state, options, retention_, *session_);
    const absl::Status prepared =
        save.ok() ? snapshot_.Take(save->declaration.fragments) : save.status();
    const absl::Status earlier = ReportEarlierFailure(name, prepared, "has been started");
    if (!prepared.ok()) {
      Abandon(prepared);
      return earlier.ok() ? prepared : earlier;
    }
    const PendingSave pending;
    unreported_.emplace_back(name, pending);
    {
      const absl::MutexLock lock(mutex_);
      saving_ = true;
    }
    saver_ = std::thread(&Impl::SaveInBackground, this, *std::move(save), options.wait.timeout,
                         options.on_copied, pending);
    TP_RETURN_IF_ERROR(earlier);
    return pending;
  }

  absl::Status WaitCopied(const WaitOptions& wait) {
    TP_RETURN_IF_ERROR(CheckProcess());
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
    return snapshot_.Prepare(bytes);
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
    session_->Leave();
    session_.reset();
    snapshot_.Clear();
    for (StallTimer timer(wait, timeout_); server_ != nullptr && interrupted.ok() &&
                                           !server_->Deserted() && timer.Idle() < timer.timeout();
         interrupted = timer.CheckInterrupt()) {
      absl::SleepFor(absl::Milliseconds(2));
    }
    server_.reset();
    TP_RETURN_IF_ERROR(TakeFailure());
    return interrupted;
  }

 private:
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
                        const std::function<absl::Status()>& on_copied,
                        const PendingSave& pending) {
    PendingSave::Outcome& outcome = *pending.outcome_;
    absl::Status copied = snapshot_.Complete();
    if (on_copied) copied.Update(on_copied());
    outcome.copied.Notify();
    if (copied.ok()) {
      outcome.result = save.Run(*session_, {timeout, [&] { return outcome.cancelled.load(); }});
    } else {
      session_->Abandon(copied);
      outcome.result = copied;
    }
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
  const int world_size_;
  const v1::Retention retention_;
  const absl::Duration timeout_;
  std::unique_ptr<EmbeddedServer> server_;
  const std::shared_ptr<RunBackend> backend_;
  const RunClient run_;
  std::unique_ptr<Session> session_;  // null once closed
  Snapshot snapshot_;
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
  TP_ASSIGN_OR_RETURN(auto session, Session::Join(bootstrap.connection, bootstrap.join,
                                                  options.connect, bootstrap.peer));
  if (session->start_writer()) bootstrap.StartWriter(options);
  return std::unique_ptr<Checkpointer>(
      new Checkpointer(std::make_unique<Impl>(std::move(bootstrap), std::move(session), options)));
}

Checkpointer::Checkpointer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Checkpointer::~Checkpointer() {
  if (impl_->InForkedChild()) {
    // Its threads did not come along, and its connections are the parent's.
    [[maybe_unused]] const Impl* abandoned = impl_.release();
  } else if (const absl::Status status = Close(); !status.ok()) {
    LOG(ERROR) << status.message();
  }
}

absl::StatusOr<Info> Checkpointer::Save(std::string_view name, const State& state,
                                        const SaveOptions& options) {
  return impl_->Save(name, state, options);
}

absl::StatusOr<PendingSave> Checkpointer::SaveAsync(std::string_view name, const State& state,
                                                    const SaveOptions& options) {
  return impl_->SaveAsync(name, state, options);
}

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
