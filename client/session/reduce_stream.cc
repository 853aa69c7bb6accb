#include "client/session/reduce_stream.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "client/session/stall_timer.h"
#include "rpc/status.h"
#include "tiepoint/v1/coordinator.grpc.pb.h"

namespace tiepoint {

ReduceStream::ReduceStream(JobPlace place, v1::ReduceRequest::Topic topic,
                           std::function<void(ReduceStream&)> on_news)
    : place_(std::move(place)), topic_(topic) {
  if (place_.world_size == 1) return;
  const absl::MutexLock lock(mutex_);
  Open();
  thread_ = std::thread(&ReduceStream::KeepUp, this, std::move(on_news));
}

ReduceStream::~ReduceStream() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  wake_.Notify();
  if (thread_.joinable()) thread_.join();
}

void ReduceStream::Open() {
  const Connection& connection = place_.connection;
  stream_ = std::make_unique<Stream>(
      connection.peer(), wake_, [&](grpc::ClientContext* context, auto* reactor) {
        connection.Authorize(*context);
        v1::CoordinatorService::Stub(connection.channel()).async()->Reduce(context, reactor);
      });
  v1::ReduceRequest request;
  v1::ReduceRequest::Hello& hello = *request.mutable_hello() = place_.hello;
  hello.set_topic(topic_);
  if (!results_.empty()) *hello.mutable_last() = results_.rbegin()->second;
  stream_->Send(std::move(request));
  if (last_sent_.has_contribution()) stream_->Send(last_sent_);
}

void ReduceStream::KeepUp(const std::function<void(ReduceStream&)>& on_news) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point opened = Clock::now();
  Clock::time_point reached = opened;
  for (;; wake_.Wait(kPollInterval)) {
    {
      const absl::MutexLock lock(mutex_);
      if (stopping_) return;
      while (const std::optional<v1::ReduceResponse> response = stream_->Receive()) {
        asked_ = std::max(asked_, response->asked());
        if (response->has_reduced()) Record(response->reduced());
      }
      const Clock::time_point now = Clock::now();
      if (place_.comes_back || place_.connection.channel()->GetState(/*try_to_connect=*/false) !=
                                   GRPC_CHANNEL_TRANSIENT_FAILURE) {
        reached = now;
      }
      if (const std::optional<absl::Status> end = stream_->End(); end && gone_.ok()) {
        if (!end->ok() && (!IsConnectionLost(*end) || now - reached > std::chrono::seconds(1))) {
          gone_ = *end;
        } else if (now - opened > std::chrono::milliseconds(100)) {
          opened = now;
          Open();
        }
      }
    }
    if (on_news) on_news(*this);
  }
}

void ReduceStream::Record(const v1::Reduced& reduced) {
  constexpr size_t kKept = 8;
  results_.emplace(reduced.round(), reduced);
  ended_ = results_.rbegin()->first;
  if (results_.size() > kKept) results_.erase(results_.begin());
}

void ReduceStream::Contribute(const v1::Contribution& contribution) {
  const absl::MutexLock lock(mutex_);
  if (stream_ != nullptr) {
    *last_sent_.mutable_contribution() = contribution;
    return stream_->Send(last_sent_);
  }
  v1::Reduced alone;
  alone.set_round(contribution.round());
  alone.set_lowest(contribution.value());
  alone.set_highest(contribution.value());
  alone.set_flags(contribution.flags());
  Record(alone);
}

uint64_t ReduceStream::asked() const {
  const absl::MutexLock lock(mutex_);
  return asked_;
}

uint64_t ReduceStream::ended() const {
  const absl::MutexLock lock(mutex_);
  return ended_;
}

std::optional<absl::StatusOr<v1::Reduced>> ReduceStream::ResultOf(uint64_t round) const {
  const absl::MutexLock lock(mutex_);
  if (const auto found = results_.find(round); found != results_.end()) {
    const absl::Status status = FromProto(found->second.status());
    if (status.ok()) return found->second;
    return status;
  }
  if (ended_ > round) return absl::CancelledError("the other ranks have gone on");
  if (!gone_.ok()) return gone_;
  return std::nullopt;
}

absl::Status ReduceStream::Await(uint64_t round, const WaitOptions& wait) const {
  const auto has_ended = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return ended_ >= round || !gone_.ok();
  };
  for (StallTimer timer(wait, place_.timeout); timer.Idle() <= timer.timeout();) {
    {
      const absl::MutexLock lock(mutex_);
      if (mutex_.AwaitWithTimeout(absl::Condition(&has_ended), kPollInterval))
        return absl::OkStatus();
    }
    TP_RETURN_IF_ERROR(timer.CheckInterrupt());
  }
  return absl::DeadlineExceededError(
      absl::StrCat("waited ", absl::FormatDuration(wait.timeout.value_or(place_.timeout)),
                   " for the other ranks, or for ", place_.connection.peer()));
}

}  // namespace tiepoint
