#include "keeper/parity/protector.h"

#include <algorithm>
#include <utility>

#include "base/status_proto.h"
#include "keeper/parity/exposure.h"
#include "keeper/parity/group.h"
#include "tiepoint/v1/parity.grpc.pb.h"

namespace tiepoint {
namespace {

using Stub = v1::ParityService::Stub;

// The most that a host may expose for each snapshot of a job that has not asked for parity.
constexpr int64_t kLittle = 32 << 20;
constexpr Peers::Way kShort{absl::Seconds(30)};
// For the Protect call, which can be long. Each piece that it fetches has a limit of its own.
constexpr Peers::Way kLong{absl::Hours(1)};

template <typename Response>
absl::StatusOr<std::vector<Response>> AllOf(std::vector<absl::StatusOr<Response>> responses) {
  TP_RETURN_IF_ERROR(FailureAmong(responses));
  std::vector<Response> all;
  all.reserve(responses.size());
  for (absl::StatusOr<Response>& response : responses) all.push_back(*std::move(response));
  return all;
}

}  // namespace

Protector::Protector(Peers& peers, bool with_parity)
    : peers_(peers),
      hosts_(peers.AllBut({})),
      with_parity_(with_parity),
      thread_(&Protector::Run, this) {}

Protector::~Protector() {
  Stop();
  thread_.join();
}

void Protector::NoteWhole(uint64_t snapshot) {
  const absl::MutexLock lock(mutex_);
  whole_ = std::max(whole_, snapshot);
}

void Protector::Stop() {
  const absl::MutexLock lock(mutex_);
  is_stopped_ = true;
}

uint64_t Protector::AwaitAfter(uint64_t settled, absl::Duration pause) {
  const auto has_news = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return is_stopped_ || whole_ > settled;
  };
  const absl::MutexLock lock(mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&is_stopped_), pause);
  mutex_.Await(absl::Condition(&has_news));
  return is_stopped_ ? 0 : whole_;
}

void Protector::Run() {
  v1::KeeperMessage::Protection told;
  told.set_is_on(true);
  absl::Duration pause;
  while (const uint64_t snapshot = told.is_on() ? AwaitAfter(told.settled(), pause) : 0) {
    v1::KeeperMessage::Protection now = told;
    now.set_settled(snapshot);
    const absl::Status status = Protect(snapshot);
    if (status.ok()) now.set_protected_snapshot(snapshot);
    if (absl::IsResourceExhausted(status)) {
      now.set_is_on(false);
      *now.mutable_refusal() = ToProto(status);
    }
    // A snapshot that a rank no longer has is given up. After anything else it tries again.
    const bool is_done = status.ok() || !now.is_on() || absl::IsNotFound(status);
    const bool is_told =
        is_done &&
        FailureAmong(peers_.AskEach(hosts_, &Stub::Settle, [&](int) { return now; }, kShort)).ok();
    if (is_told) told = now;
    pause = is_told ? absl::ZeroDuration() : absl::Milliseconds(100);
  }
}

absl::StatusOr<std::vector<v1::Exposed>> Protector::Expose(uint64_t snapshot) {
  v1::ExposeRequest request;
  request.set_snapshot(snapshot);
  // With parity, no replica is left out. Each rank then gets its own bytes back, even of replicas
  // that have drifted.
  if (with_parity_) request.mutable_replicated();
  TP_ASSIGN_OR_RETURN(
      auto exposed,
      AllOf(peers_.AskEach(hosts_, &Stub::Expose, [&](int) { return request; }, kShort)));
  if (std::ranges::count(exposed, 0, &v1::Exposed::sections_size) == 0) return exposed;

  v1::DescribeRequest describe;
  describe.set_snapshot(snapshot);
  TP_ASSIGN_OR_RETURN(
      const auto candidates,
      AllOf(peers_.AskEach(hosts_, &Stub::Describe, [&](int) { return describe; }, kShort)));
  const std::vector<v1::DescribeResponse> replicated = FindReplicated(candidates);
  const auto request_for = [&](int host) {
    v1::ExposeRequest own = request;
    *own.mutable_replicated() = replicated[host];
    return own;
  };
  return AllOf(peers_.AskEach(hosts_, &Stub::Expose, request_for, kShort));
}

absl::Status Protector::Protect(uint64_t snapshot) {
  TP_ASSIGN_OR_RETURN(const std::vector<v1::Exposed> exposed, Expose(snapshot));
  const auto is_much = [](const v1::Exposed& one) { return SizeOf(one) > kLittle; };
  if (!with_parity_ && std::ranges::any_of(exposed, is_much))
    return absl::ResourceExhaustedError("a host holds much that no other has a replica of");
  const auto request_for = [&](int host) {
    const Group group = Group::Of(host, static_cast<int>(hosts_.size()));
    v1::ProtectRequest request;
    request.set_snapshot(snapshot);
    const auto members = std::span(exposed).subspan(group.first, group.size);
    request.mutable_group()->Assign(members.begin(), members.end());
    return request;
  };
  return FailureAmong(peers_.AskEach(hosts_, &Stub::Protect, request_for, kLong));
}

}  // namespace tiepoint
