#ifndef TIEPOINT_TESTS_SUPPORT_RECORDING_OUTBOX_H_
#define TIEPOINT_TESTS_SUPPORT_RECORDING_OUTBOX_H_

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "base/status_proto.h"
#include "rpc/outbox.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint::testing {

// Stands for a rank's stream, and keeps what is sent on it. Threads may share it.
class RecordingOutbox : public Outbox<v1::AttendResponse> {
 public:
  void Send(v1::AttendResponse response) override {
    const absl::MutexLock lock(mutex_);
    sent_.push_back(std::move(response));
  }
  void Close(const absl::Status&) override {}

  std::vector<v1::AttendResponse> sent() const {
    const absl::MutexLock lock(mutex_);
    return sent_;
  }

  // By the rank's own number for the call.
  std::optional<absl::Status> VerdictOf(uint64_t call) const {
    for (const v1::AttendResponse& response : sent()) {
      if (response.has_verdict() && response.call() == call)
        return FromProto(response.verdict().status());
    }
    return std::nullopt;
  }

 private:
  mutable absl::Mutex mutex_;
  std::vector<v1::AttendResponse> sent_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint::testing

#endif  // TIEPOINT_TESTS_SUPPORT_RECORDING_OUTBOX_H_
