#ifndef TIEPOINT_RPC_SERVER_STREAM_H_
#define TIEPOINT_RPC_SERVER_STREAM_H_

#include <grpcpp/support/server_callback.h>

#include <deque>
#include <memory>
#include <optional>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "rpc/outbox.h"
#include "rpc/status.h"

namespace tiepoint {

// Serves a two-way stream as an Outbox and a Listener, without a thread of its own.
template <typename In, typename Out>
class ServerStream final : public grpc::ServerBidiReactor<In, Out>, public Outbox<Out> {
 public:
  // Serves it with Handler(outbox, arguments...), or ends it at once if `admission` is a failure.
  template <typename Handler, typename... Arguments>
  static grpc::ServerBidiReactor<In, Out>* Serve(const absl::Status& admission,
                                                 Arguments&... arguments) {
    const auto stream = std::make_shared<ServerStream>();
    stream->self_ = stream;
    if (admission.ok()) {
      stream->listener_ = std::make_unique<Handler>(stream, arguments...);
      stream->StartRead(&stream->incoming_);
    } else {
      stream->Close(admission);
    }
    return stream.get();
  }

  void Send(Out message) override {
    const absl::MutexLock lock(mutex_);
    if (closing_) return;
    queue_.push_back(std::move(message));
    if (queue_.size() == 1) this->StartWrite(&queue_.front());
  }

  void Close(const absl::Status& status) override {
    const absl::MutexLock lock(mutex_);
    if (closing_) return;
    closing_ = ToGrpc(status);
    if (queue_.empty()) this->Finish(*closing_);
  }

 private:
  void OnReadDone(bool ok) override {
    const absl::Status status = ok ? listener_->Receive(std::move(incoming_)) : absl::OkStatus();
    if (ok && status.ok()) {
      const absl::MutexLock lock(mutex_);
      if (!closing_) return this->StartRead(&incoming_);
    }
    listener_.reset();
    Close(status);
  }

  void OnWriteDone(bool ok) override {
    const absl::MutexLock lock(mutex_);
    queue_.pop_front();
    // The read fails too, and that closes the stream.
    if (!ok) queue_.clear();
    if (!queue_.empty()) {
      this->StartWrite(&queue_.front());
    } else if (closing_) {
      this->Finish(*closing_);
    }
  }

  void OnDone() override { const std::shared_ptr<ServerStream> last = std::move(self_); }

  std::shared_ptr<ServerStream> self_;  // gRPC's reference
  std::unique_ptr<Listener<In>> listener_;
  In incoming_;
  absl::Mutex mutex_;
  std::deque<Out> queue_ ABSL_GUARDED_BY(mutex_);  // the front is being written
  std::optional<grpc::Status> closing_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_RPC_SERVER_STREAM_H_
