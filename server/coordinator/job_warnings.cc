#include "server/coordinator/job_warnings.h"

#include <memory>
#include <string>
#include <utility>

#include "absl/log/log.h"

namespace tiepoint {

void JobWarnings::SetListener(std::shared_ptr<SessionOutbox> outbox) {
  const absl::MutexLock lock(mutex_);
  listener_ = std::move(outbox);
}

void JobWarnings::Log(const std::string& message) {
  v1::AttendResponse response;
  response.set_event(message);
  const absl::MutexLock lock(mutex_);
  if (listener_ != nullptr) listener_->Send(std::move(response));
}

void JobWarnings::Show(const std::string& message) {
  std::shared_ptr<SessionOutbox> listener;
  {
    const absl::MutexLock lock(mutex_);
    listener = listener_;
  }
  LOG_IF(WARNING, always_log_ || listener == nullptr) << message;
  if (listener == nullptr) return;
  v1::AttendResponse response;
  response.set_warning(message);
  listener->Send(std::move(response));
}

}  // namespace tiepoint
