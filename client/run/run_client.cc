#include "tiepoint/client/run_client.h"

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/run/run_backend.h"
#include "client/session/stall_timer.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

absl::StatusOr<std::optional<Info>> FindLatest(RunBackend& run, bool with_state) {
  const RetryScope retries({.timeout = run.timeout()});
  const absl::StatusOr<v1::Checkpoint> latest = run.Get(kLatest, with_state);
  if (latest.ok()) return ToInfo(*latest);
  if (absl::IsNotFound(latest.status()) && KindOf(latest.status()) == ErrorKind::kNone)
    return std::nullopt;
  return latest.status();
}

}  // namespace

absl::StatusOr<RunClient> RunClient::Connect(std::string_view target,
                                             const ConnectOptions& options) {
  TP_ASSIGN_OR_RETURN(auto backend, MakeBackend(target, options));
  return RunClient(std::move(backend));
}

absl::StatusOr<std::vector<Info>> RunClient::List() const {
  const RetryScope retries({.timeout = backend_->timeout()});
  TP_ASSIGN_OR_RETURN(const RunListing listed, backend_->List(/*checks_files=*/true));
  std::vector<Info> infos;
  infos.reserve(listed.checkpoints.size());
  for (const auto& one : listed.checkpoints) infos.push_back(ToInfo(one->summary));
  return infos;
}

absl::StatusOr<std::optional<Info>> RunClient::Latest() const {
  return FindLatest(*backend_, /*with_state=*/false);
}

absl::StatusOr<std::optional<Info>> RunClient::LatestWithState() const {
  return FindLatest(*backend_, /*with_state=*/true);
}

absl::StatusOr<Checkpoint> RunClient::Open(const CheckpointRef& checkpoint) const {
  TP_RETURN_IF_ERROR(CheckRef(checkpoint));
  const RetryScope retries({.timeout = backend_->timeout()});
  for (std::string tried;;) {
    TP_ASSIGN_OR_RETURN(const v1::Checkpoint summary,
                        backend_->Get(checkpoint, /*with_state=*/false));
    const std::string& id = summary.manifest().id();
    auto reader = backend_->Open(summary, /*holds=*/true, {});
    if (reader.ok()) return Checkpoint(*std::move(reader));
    // It may have been pruned or replaced before the hold was there.
    if (!absl::IsNotFound(reader.status()) || std::exchange(tried, id) == id)
      return reader.status();
  }
}

absl::Status RunClient::Verify(const CheckpointRef& checkpoint, const WaitOptions& wait,
                               const std::function<void(int64_t, int64_t)>& progress) const {
  TP_RETURN_IF_ERROR(CheckRef(checkpoint));
  const RetryScope retries(RetryLimitOf(wait, backend_->timeout()));
  StallTimer timer(wait, absl::InfiniteDuration());
  return backend_->Verify(checkpoint, wait, [&](int64_t done, int64_t total) {
    if (progress) progress(done, total);
    return timer.CheckInterrupt();
  });
}

absl::StatusOr<Info> RunClient::Strip(const CheckpointRef& checkpoint,
                                      const WaitOptions& wait) const {
  TP_RETURN_IF_ERROR(CheckRef(checkpoint));
  const RetryScope retries(RetryLimitOf(wait, backend_->timeout()));
  StallTimer timer(wait, absl::InfiniteDuration());
  TP_ASSIGN_OR_RETURN(const v1::Checkpoint stripped,
                      backend_->Strip(checkpoint, wait, [&](int64_t done, int64_t total) {
                        if (wait.on_progress) wait.on_progress(done, total);
                        return timer.CheckInterrupt();
                      }));
  return ToInfo(stripped);
}

absl::Status RunClient::Delete(const CheckpointRef& checkpoint) const {
  TP_RETURN_IF_ERROR(CheckRef(checkpoint));
  const RetryScope retries({.timeout = backend_->timeout()});
  return backend_->Delete(checkpoint);
}

absl::Status RunClient::Prune(std::string_view name) const {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", name));
  const RetryScope retries({.timeout = backend_->timeout()});
  return backend_->PruneNamed(name);
}

absl::Status RunClient::PruneToLast(int keep_last, const std::vector<std::string>& keep,
                                    std::string_view prefix) const {
  if (keep_last < 1 || !IsUtf8(prefix))
    return absl::InvalidArgumentError("keep_last must be positive, and the prefix UTF-8");
  v1::Retention retention;
  retention.set_keep_last(keep_last);
  retention.set_prefix(prefix);
  for (const std::string& name : keep) {
    TP_RETURN_IF_ERROR(CheckName("checkpoint", name));
    retention.add_keep_names(name);
  }
  const RetryScope retries({.timeout = backend_->timeout()});
  return backend_->Prune(retention);
}

absl::StatusOr<Info> RunClient::RollBack(const CheckpointRef& checkpoint) const {
  TP_RETURN_IF_ERROR(CheckRef(checkpoint));
  const RetryScope retries({.timeout = backend_->timeout()});
  TP_ASSIGN_OR_RETURN(const v1::Checkpoint latest, backend_->RollBack(checkpoint));
  return ToInfo(latest);
}

absl::Status RunClient::Pin(const CheckpointRef& checkpoint) const {
  TP_RETURN_IF_ERROR(CheckRef(checkpoint));
  const RetryScope retries({.timeout = backend_->timeout()});
  return backend_->SetPinned(checkpoint, true);
}

absl::Status RunClient::Unpin(const CheckpointRef& checkpoint) const {
  TP_RETURN_IF_ERROR(CheckRef(checkpoint));
  const RetryScope retries({.timeout = backend_->timeout()});
  return backend_->SetPinned(checkpoint, false);
}

}  // namespace tiepoint
