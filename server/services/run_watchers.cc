#include "server/services/run_watchers.h"

#include <cstddef>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/status_macros.h"

namespace tiepoint {
namespace {

// Each takes three of the kernel's watches, of which a user may have as few as 8,192.
constexpr size_t kMostRuns = 1024;

absl::Status StoppedError() { return absl::UnavailableError("the daemon is stopping"); }

}  // namespace

void RunWatchers::Tell(const std::string& run) {
  const absl::MutexLock lock(mutex_);
  const auto found = by_run_.find(run);
  if (found == by_run_.end()) return;
  for (auto& [outbox, watcher] : found->second) {
    watcher.has_news = true;
    watcher.AnswerIfDue(outbox);
  }
}

void RunWatchers::Stop() {
  const absl::MutexLock lock(mutex_);
  stopped_ = true;
  folders_.Interrupt();
  for (const auto& [run, watchers] : by_run_) {
    for (const WatcherOutbox& outbox : std::views::keys(watchers)) outbox->Close(StoppedError());
  }
}

void RunWatchers::Watcher::AnswerIfDue(const WatcherOutbox& outbox) {
  if (!has_asked || !has_news) return;
  has_asked = has_news = false;
  outbox->Send({});
}

absl::Status RunWatchers::Ask(const std::string& run, const WatcherOutbox& outbox) {
  const absl::MutexLock lock(mutex_);
  if (stopped_) return StoppedError();
  if (!by_run_.contains(run)) {
    if (by_run_.size() >= kMostRuns) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the limit of ", kMostRuns, " watched runs has been reached"));
    }
    if (!listener_.joinable()) listener_ = std::jthread(&RunWatchers::Listen, this);
    folders_.Interrupt();
  }
  Watcher& watcher = by_run_[run][outbox];
  watcher.has_asked = true;
  watcher.AnswerIfDue(outbox);
  return absl::OkStatus();
}

void RunWatchers::Remove(const std::string& run, const WatcherOutbox& outbox) {
  const absl::MutexLock lock(mutex_);
  const auto found = by_run_.find(run);
  if (found == by_run_.end()) return;
  found->second.erase(outbox);
  if (found->second.empty()) by_run_.erase(found);
}

void RunWatchers::Listen() {
  for (;;) {
    FolderWatch::Runs watched;
    {
      const absl::MutexLock lock(mutex_);
      if (stopped_) return;
      for (const std::string& run : std::views::keys(by_run_)) watched.insert(watched.end(), run);
    }
    for (const std::string& run : folders_.Wait(watched, absl::InfiniteDuration())) Tell(run);
  }
}

RunWatchers::Stream::~Stream() {
  if (run_) watchers_.Remove(*run_, outbox_);
}

absl::Status RunWatchers::Stream::Receive(v1::WatchRequest request) {
  if (!run_) {
    TP_ASSIGN_OR_RETURN(const Catalogue run, watchers_.runs_.Open(request.run()));
    run_ = run.Path("");
  }
  return watchers_.Ask(*run_, outbox_);
}

}  // namespace tiepoint
