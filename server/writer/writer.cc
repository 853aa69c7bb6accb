#include "server/writer/writer.h"

#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "base/status_proto.h"

namespace tiepoint {

void Writer::TakeOrder(v1::EnlistResponse order, const ShareWriter::Notify& notify) {
  if (order.has_share()) return Begin(order.attempt(), std::move(*order.mutable_share()), notify);
  if (order.has_forget()) return budget_.Forget(order.forget());
  const std::shared_ptr<ShareWriter> share_writer = Find(order.attempt());
  if (share_writer == nullptr) return;
  if (order.has_plan()) share_writer->Add(order.plan());
  if (order.has_cancel()) share_writer->Cancel(absl::CancelledError("the attempt was given up"));
}

void Writer::Begin(const std::string& attempt, v1::Share share, const ShareWriter::Notify& notify) {
  const auto tell = [attempt, notify](v1::EnlistRequest note) {
    note.set_attempt(attempt);
    notify(std::move(note));
  };
  const auto share_writer = std::make_shared<ShareWriter>(options_, std::move(share), tell);
  const absl::MutexLock lock(mutex_);
  if (running_.contains(attempt)) return;
  running_[attempt] = {share_writer, std::jthread([this, attempt, share_writer, tell] {
                         v1::EnlistRequest note;
                         *note.mutable_done() = ToProto(share_writer->Run(budget_));
                         tell(std::move(note));
                         std::jthread earlier;
                         const absl::MutexLock ending(mutex_);
                         earlier = std::exchange(
                             last_ended_, std::move(running_.extract(attempt).mapped().thread));
                       })};
}

std::shared_ptr<ShareWriter> Writer::Find(const std::string& attempt) const {
  const absl::MutexLock lock(mutex_);
  const auto found = running_.find(attempt);
  return found == running_.end() ? nullptr : found->second.share_writer;
}

void Writer::Reset() {
  std::jthread last;
  const auto all_ended = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return running_.empty(); };
  const absl::MutexLock lock(mutex_);
  for (const auto& [attempt, running] : running_) {
    running.share_writer->Cancel(absl::UnavailableError("the writer has lost its coordinator"));
  }
  mutex_.Await(absl::Condition(&all_ended));
  last = std::move(last_ended_);
  budget_.ForgetAll();
}

bool Writer::idle() const {
  const absl::MutexLock lock(mutex_);
  return running_.empty();
}

absl::Status Writer::Stream::Receive(v1::TransferRequest request) {
  if (rank_ < 0 ? !request.has_attach() || request.attach().rank() < 0 : !request.has_answer()) {
    return absl::InvalidArgumentError("a transfer is one Attach and then Answers");
  }
  if (request.has_attach()) {
    rank_ = request.attach().rank();
    share_writer_ = writer_.Find(request.attach().attempt());
  }
  const std::shared_ptr<ShareWriter> share_writer = share_writer_.lock();
  if (share_writer == nullptr) {
    // The attempt is over. A holder of replicas may never have been needed.
    outbox_->Close(absl::OkStatus());
  } else if (request.has_attach()) {
    share_writer->Attach(request.attach(), outbox_);
  } else {
    share_writer->Deliver(rank_, outbox_.get(), std::move(*request.mutable_answer()));
  }
  return absl::OkStatus();
}

}  // namespace tiepoint
