#ifndef TIEPOINT_RPC_CLIENT_STREAM_H_
#define TIEPOINT_RPC_CLIENT_STREAM_H_

#include <grpcpp/client_context.h>
#include <grpcpp/support/client_callback.h>

#include <deque>
#include <optional>
#include <string>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "rpc/status.h"

namespace tiepoint {

// Lets one thread wait for news from several streams.
class Doorbell {
 public:
  void Ring() {
    const absl::MutexLock lock(mutex_);
    rung_ = true;
  }

  // Returns at once if it has rung since the last call.
  void Wait(absl::Duration limit) {
    const absl::MutexLock lock(mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&rung_), limit);
    rung_ = false;
  }

 private:
  absl::Mutex mutex_;
  bool rung_ ABSL_GUARDED_BY(mutex_) = false;
};

// A client's two-way stream, of which no call blocks. Threads may share it.
template <typename Out, typename In>
class ClientStream final : public grpc::ClientBidiReactor<Out, In> {
 public:
  // `open(context, reactor)` makes the stub's call. The doorbell, which must outlive the stream,
  // rings for each message and for the end.
  template <typename Open>
  ClientStream(std::string peer, Doorbell& doorbell, Open open)
      : peer_(std::move(peer)), doorbell_(doorbell) {
    open(&context_, this);
    // Writes start outside gRPC's callbacks, so the call is held open until reading has ended.
    this->AddHold();
    this->StartRead(&incoming_);
    this->StartCall();
  }

  // Cancels the stream if it is still open.
  ~ClientStream() override {
    context_.TryCancel();
    const absl::MutexLock lock(mutex_, absl::Condition(&done_));
  }

  void Send(Out message) {
    const absl::MutexLock lock(mutex_);
    if (!writable_) return;
    outgoing_.push_back(std::move(message));
    if (outgoing_.size() == 1) this->StartWrite(&outgoing_.front());
  }

  std::optional<In> Receive() {
    const absl::MutexLock lock(mutex_);
    if (received_.empty()) return std::nullopt;
    In message = std::move(received_.front());
    received_.pop_front();
    return message;
  }

  // How it ended, once it has and every message has been received.
  std::optional<absl::Status> End() const {
    const absl::MutexLock lock(mutex_);
    if (!done_ || !received_.empty()) return std::nullopt;
    return status_;
  }

 private:
  void OnReadDone(bool ok) override {
    {
      const absl::MutexLock lock(mutex_);
      if (ok) received_.push_back(std::move(incoming_));
      writable_ = ok;
    }
    if (!ok) return this->RemoveHold();
    doorbell_.Ring();
    this->StartRead(&incoming_);
  }

  void OnWriteDone(bool ok) override {
    const absl::MutexLock lock(mutex_);
    outgoing_.pop_front();
    if (!ok || !writable_) outgoing_.clear();
    if (!outgoing_.empty()) this->StartWrite(&outgoing_.front());
  }

  void OnDone(const grpc::Status& status) override {
    const absl::MutexLock lock(mutex_);
    status_ = FromGrpc(status, peer_);
    done_ = true;
    doorbell_.Ring();
  }

  const std::string peer_;
  Doorbell& doorbell_;
  grpc::ClientContext context_;
  In incoming_;
  mutable absl::Mutex mutex_;
  std::deque<Out> outgoing_ ABSL_GUARDED_BY(mutex_);  // the front is being written
  std::deque<In> received_ ABSL_GUARDED_BY(mutex_);
  bool writable_ ABSL_GUARDED_BY(mutex_) = true;
  bool done_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_RPC_CLIENT_STREAM_H_
