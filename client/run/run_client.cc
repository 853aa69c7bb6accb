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
#include "client/run/run_backend.h"
#include "client/session/stall_timer.h"
#include "tiepoint/shard/errors.h"
#include "store/names.h"

namespace tiepoint {

absl::StatusOr<RunClient> RunClient::Connect(std::string_view target,
                                             const ConnectOptions& options) {
  TP_ASSIGN_OR_RETURN(auto backend, MakeBackend(target, options));
  return RunClient(std::move(backend));
}

absl::StatusOr<std::vector<Info>> RunClient::List() const {
  const RetryScope retries({.timeout = backend_->timeout()});
  TP_ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> summaries, backend_->List());
  std::vector<Info> infos;
  infos.reserve(summaries.size());
  for (const v1::Checkpoint& summary : summaries) infos.push_back(ToInfo(summary));
  return infos;
}

absl::StatusOr<std::optional<Info>> RunClient::Latest() const {
  const RetryScope retries({.timeout = backend_->timeout()});
  const absl::StatusOr<v1::Checkpoint> latest = backend_->Get(kLatest);
  if (latest.ok()) return ToInfo(*latest);
  if (absl::IsNotFound(latest.status()) && KindOf(latest.status()) == ErrorKind::kNone) {
    return std::nullopt;
  }
  return latest.status();
}

absl::StatusOr<Checkpoint> RunClient::Open(std::string_view name) const {
  TP_RETURN_IF_ERROR(CheckNameOrLatest(name));
  const RetryScope retries({.timeout = backend_->timeout()});
  for (std::string tried;;) {
    TP_ASSIGN_OR_RETURN(const v1::Checkpoint summary, backend_->Get(name));
    const std::string& id = summary.manifest().id();
    auto reader = backend_->Open(summary, /*holds=*/true, {});
    if (reader.ok()) return Checkpoint(*std::move(reader));
    // It may have been pruned or replaced before the hold was there.
    if (!absl::IsNotFound(reader.status()) || std::exchange(tried, id) == id)
      return reader.status();
  }
}

absl::Status RunClient::Verify(std::string_view name, const WaitOptions& wait,
                               const std::function<void(int64_t, int64_t)>& progress) const {
  TP_RETURN_IF_ERROR(CheckNameOrLatest(name));
  const RetryScope retries(RetryLimitOf(wait, backend_->timeout()));
  StallTimer timer(wait, absl::InfiniteDuration());
  return backend_->Verify(name, wait, [&](int64_t done, int64_t total) {
    if (progress) progress(done, total);
    return timer.CheckInterrupt();
  });
}

absl::Status RunClient::Delete(std::string_view name) const {
  TP_RETURN_IF_ERROR(CheckNameOrLatest(name));
  const RetryScope retries({.timeout = backend_->timeout()});
  return backend_->Delete(name);
}

absl::Status RunClient::Prune(std::string_view name) const {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", name));
  const RetryScope retries({.timeout = backend_->timeout()});
  return backend_->Prune(name);
}

absl::Status RunClient::Pin(std::string_view name) const {
  TP_RETURN_IF_ERROR(CheckNameOrLatest(name));
  const RetryScope retries({.timeout = backend_->timeout()});
  return backend_->SetPinned(name, true);
}

absl::Status RunClient::Unpin(std::string_view name) const {
  TP_RETURN_IF_ERROR(CheckNameOrLatest(name));
  const RetryScope retries({.timeout = backend_->timeout()});
  return backend_->SetPinned(name, false);
}

}  // namespace tiepoint
