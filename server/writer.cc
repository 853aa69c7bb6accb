#include "server/writer.h"

#include <memory>
#include <string>
#include <utility>

namespace tiepoint {

void Writer::Add(const std::string& attempt, std::shared_ptr<Transfer> transfer) {
  const absl::MutexLock lock(mutex_);
  transfers_[attempt] = std::move(transfer);
}

void Writer::Remove(const std::string& attempt) {
  const absl::MutexLock lock(mutex_);
  transfers_.erase(attempt);
}

absl::Status Writer::Stream::Receive(v1::TransferRequest request) {
  if (rank_ < 0 ? !request.has_attach() || request.attach().rank() < 0 : !request.has_answer()) {
    return absl::InvalidArgumentError("a transfer is one Attach and then Answers");
  }
  if (request.has_attach()) {
    rank_ = request.attach().rank();
    const absl::MutexLock lock(writer_.mutex_);
    const auto found = writer_.transfers_.find(request.attach().attempt());
    if (found != writer_.transfers_.end()) transfer_ = found->second;
  }
  const std::shared_ptr<Transfer> transfer = transfer_.lock();
  if (transfer == nullptr) {
    // The attempt is over. A holder of replicas may never have been needed.
    outbox_->Close(absl::OkStatus());
  } else if (request.has_attach()) {
    transfer->Attach(rank_, outbox_);
  } else {
    transfer->Deliver(rank_, std::move(*request.mutable_answer()));
  }
  return absl::OkStatus();
}

}  // namespace tiepoint
