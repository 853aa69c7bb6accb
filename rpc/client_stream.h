#ifndef TIEPOINT_RPC_CLIENT_STREAM_H_
#define TIEPOINT_RPC_CLIENT_STREAM_H_

#include <grpcpp/client_context.h>
#include <grpcpp/support/client_callback.h>

#include <deque>
#include <memory>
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
class WakeSignal {
 public:
  void Notify() {
    const absl::MutexLock lock(mutex_);
    notified_ = true;
  }

  // Returns at once if it has been notified since the last call.
  void Wait(absl::Duration limit) {
    const absl::MutexLock lock(mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&notified_), limit);
    notified_ = false;
  }

 private:
  absl::Mutex mutex_;
  bool notified_ ABSL_GUARDED_BY(mutex_) = false;
};

// A client's two-way stream, of which no call blocks. Threads may share it.
template <typename Out, typename In>
class ClientStream {
 public:
  // `open(context, reactor)` makes the stub's call. `wake`, which must outlive the stream,
  // is notified for each message and for the end.
  template <typename Open>
  ClientStream(std::string peer, WakeSignal& wake, Open open)
      : call_(std::make_shared<Call>(std::move(peer), wake)) {
    call_->self = call_;
    open(&call_->context, call_.get());
    // Writes start outside gRPC's callbacks, so the call is held open until reading has ended.
    call_->AddHold();
    call_->StartRead(&call_->incoming);
    call_->StartCall();
  }
  ClientStream(const ClientStream&) = delete;
  ClientStream& operator=(const ClientStream&) = delete;

  // Cancels the stream if it is still open. gRPC does not end a call while the socket has yet to
  // take a write, which a frozen peer prevents for good, so such a call is left to end by itself.
  ~ClientStream() {
    call_->context.TryCancel();
    const absl::MutexLock lock(call_->mutex);
    call_->wake = nullptr;
    call_->writable = false;
    call_->mutex.AwaitWithTimeout(absl::Condition(&call_->done), absl::Seconds(1));
  }

  void Send(Out message) {
    const absl::MutexLock lock(call_->mutex);
    if (!call_->writable) return;
    call_->outgoing.push_back(std::move(message));
    if (call_->outgoing.size() == 1) call_->StartWrite(&call_->outgoing.front());
  }

  std::optional<In> Receive() {
    const absl::MutexLock lock(call_->mutex);
    if (call_->received.empty()) return std::nullopt;
    In message = std::move(call_->received.front());
    call_->received.pop_front();
    return message;
  }

  // How it ended, once it has and every message has been received.
  std::optional<absl::Status> End() const {
    const absl::MutexLock lock(call_->mutex);
    if (!call_->done || !call_->received.empty()) return std::nullopt;
    return call_->status;
  }

 private:
  struct Call final : grpc::ClientBidiReactor<Out, In> {
    Call(std::string peer, WakeSignal& wake) : peer(std::move(peer)), wake(&wake) {}

    void OnReadDone(bool ok) override {
      {
        const absl::MutexLock lock(mutex);
        if (ok) received.push_back(std::move(incoming));
        writable = writable && ok;
        if (wake != nullptr) wake->Notify();
      }
      ok ? this->StartRead(&incoming) : this->RemoveHold();
    }

    void OnWriteDone(bool ok) override {
      const absl::MutexLock lock(mutex);
      outgoing.pop_front();
      if (!ok || !writable) outgoing.clear();
      if (!outgoing.empty()) this->StartWrite(&outgoing.front());
    }

    void OnDone(const grpc::Status& outcome) override {
      const std::shared_ptr<Call> last = std::move(self);
      const absl::MutexLock lock(mutex);
      status = FromGrpc(outcome, peer);
      done = true;
      if (wake != nullptr) wake->Notify();
    }

    const std::string peer;
    std::shared_ptr<Call> self;  // gRPC's reference
    grpc::ClientContext context;
    In incoming;
    absl::Mutex mutex;
    WakeSignal* wake ABSL_GUARDED_BY(mutex);
    std::deque<Out> outgoing ABSL_GUARDED_BY(mutex);  // the front is being written
    std::deque<In> received ABSL_GUARDED_BY(mutex);
    bool writable ABSL_GUARDED_BY(mutex) = true;
    bool done ABSL_GUARDED_BY(mutex) = false;
    absl::Status status ABSL_GUARDED_BY(mutex);
  };

  const std::shared_ptr<Call> call_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_RPC_CLIENT_STREAM_H_
