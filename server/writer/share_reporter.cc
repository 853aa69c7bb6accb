#include "server/writer/share_reporter.h"

#include <chrono>
#include <utility>
#include <vector>

namespace tiepoint {

void ShareReporter::Add(const v1::Written& written) {
  // The most checksums in one report, which keeps it far below the message limit.
  constexpr int kMostChecksums = 1 << 14;
  const absl::MutexLock lock(mutex_);
  wrote_since_tick_ = true;
  v1::Written& held = *held_.mutable_written();
  held.MergeFrom(written);
  // Report at once after a quiet time, as the coordinator's timeout may be about to pass.
  const auto now = std::chrono::steady_clock::now();
  const bool was_quiet = now - std::exchange(last_added_, now) > interval_;
  if (was_quiet || held.blocks_size() + held.tensors_size() >= kMostChecksums) FlushLocked();
}

void ShareReporter::Tick(absl::FunctionRef<std::vector<int>()> awaited_ranks) {
  const auto now = std::chrono::steady_clock::now();
  if (now - last_tick_ < interval_) return;
  last_tick_ = now;
  std::vector<int> awaited = awaited_ranks();
  const absl::MutexLock lock(mutex_);
  FlushLocked();
  if (std::exchange(wrote_since_tick_, false)) awaited.clear();
  if (awaited == told_awaited_) return;
  told_awaited_ = std::move(awaited);
  v1::EnlistRequest note;
  note.mutable_awaiting()->mutable_ranks()->Assign(told_awaited_.begin(), told_awaited_.end());
  notify_(std::move(note));
}

void ShareReporter::Flush() {
  const absl::MutexLock lock(mutex_);
  FlushLocked();
}

void ShareReporter::FlushLocked() {
  if (held_.request_case() != v1::EnlistRequest::REQUEST_NOT_SET) notify_(std::exchange(held_, {}));
}

}  // namespace tiepoint
