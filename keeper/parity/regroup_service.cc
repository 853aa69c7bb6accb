#include "keeper/parity/regroup_service.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "keeper/parity/group.h"

namespace tiepoint {
namespace {

using Stub = v1::RegroupService::Stub;

// A host that twice takes longer to answer is taken for lost.
constexpr Peers::Way kPing{absl::Seconds(3)};
constexpr absl::Duration kPingInterval = absl::Milliseconds(200);
constexpr absl::Duration kLongestWithoutLeader = absl::Minutes(1);

template <typename Request, typename Response>
std::vector<absl::StatusOr<Response>> AskTwice(Peers& peers, std::span<const int> hosts,
                                               KeeperMethod<Stub, Request, Response> method,
                                               const Request& request) {
  const auto same = [&](int) { return request; };
  auto answers = peers.AskEach(hosts, method, same, kPing);
  return FailureAmong(answers).ok() ? answers : peers.AskEach(hosts, method, same, kPing);
}

// The snapshots that all of `hosts` have, with the parity for those of the `lost` ones.
std::vector<uint64_t> Rebuildable(std::span<const int> hosts,
                                  const std::vector<absl::StatusOr<v1::PingResponse>>& pongs,
                                  std::span<const int> lost, int count) {
  std::optional<std::vector<uint64_t>> common;
  for (const int host : lost) {
    const Group group = Group::Of(host, count);
    if (std::ranges::count_if(lost, [&](int other) { return group.Has(other); }) > 1) return {};
  }
  for (size_t index = 0; index < hosts.size(); ++index) {
    if (!pongs[index].ok()) continue;
    const Group group = Group::Of(hosts[index], count);
    const bool rebuilds = std::ranges::any_of(lost, [&](int host) { return group.Has(host); });
    const auto& own = rebuilds ? pongs[index]->with_parity() : pongs[index]->held();
    if (!common) common.emplace(own.begin(), own.end());
    std::erase_if(*common,
                  [&](uint64_t snapshot) { return std::ranges::count(own, snapshot) == 0; });
  }
  return common.value_or(std::vector<uint64_t>());
}

}  // namespace

RegroupService::Pongs RegroupService::PingEach(std::span<const int> hosts, bool job_has_ended) {
  v1::PingRequest request;
  request.set_job_has_ended(job_has_ended);
  return AskTwice(peers_, hosts, &Stub::Ping, request);
}

absl::Status RegroupService::CheckReach() {
  std::vector<int> hosts = Group::Of(peers_.self(), peers_.count()).OthersThan(peers_.self());
  hosts.push_back(0);
  return FailureAmong(PingEach(hosts, /*job_has_ended=*/false));
}

void RegroupService::StartWatching(Authority* authority) {
  const absl::MutexLock lock(mutex_);
  if (final_) return;
  is_watching_ = true;
  watcher_ = std::thread([this, authority] {
    Watch(authority);
    const absl::MutexLock relock(mutex_);
    is_watching_ = false;
  });
}

bool RegroupService::is_watching() const {
  const absl::MutexLock lock(mutex_);
  return is_watching_;
}

void RegroupService::NoteJobEnded() {
  const absl::MutexLock lock(mutex_);
  has_job_ended_ = true;
}

bool RegroupService::has_job_ended() const {
  const absl::MutexLock lock(mutex_);
  return has_job_ended_;
}

bool RegroupService::IsOver(int round) const {
  const absl::MutexLock lock(mutex_);
  return final_ || round < round_.number();
}

void RegroupService::NoteOutcome(int round, const absl::Status& outcome, bool is_final) {
  const absl::MutexLock lock(mutex_);
  if (round == round_.number() && !outcome_) outcome_ = outcome;
  // A round that has been fenced may have a successor.
  if (is_final && !final_ && !absl::IsAborted(outcome)) final_ = outcome;
}

absl::Status RegroupService::AwaitOutcome() {
  const auto is_known = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return final_ || (outcome_ && !is_watching_);
  };
  const absl::MutexLock lock(mutex_, absl::Condition(&is_known));
  return final_.value_or(outcome_.value_or(absl::OkStatus()));
}

void RegroupService::Stop() {
  {
    const absl::MutexLock lock(mutex_);
    final_ = final_.value_or(absl::CancelledError("the keeper is ending"));
  }
  if (watcher_.joinable()) watcher_.join();
}

void RegroupService::Watch(Authority* authority) {
  const auto has_ended = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return has_job_ended_ || final_;
  };
  const auto is_over = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return final_.has_value(); };
  std::vector<int> ahead(std::min(peers_.self(), kLeaders));
  std::iota(ahead.begin(), ahead.end(), 0);
  absl::Time led = absl::InfiniteFuture();
  for (absl::Duration pause;; pause = kPingInterval) {
    bool has_outcome = false;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&has_ended));
      if (mutex_.AwaitWithTimeout(absl::Condition(&is_over), pause)) return;
      has_outcome = outcome_.has_value();
      std::erase_if(ahead, [&](int host) ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
        return std::ranges::count(round_.lost_hosts(), host) > 0;
      });
    }
    led = std::min(led, absl::Now());
    const Pongs pongs = PingEach(ahead, /*job_has_ended=*/true);
    const auto is_gone = [](const auto& pong) { return absl::IsUnavailable(pong.status()); };
    if (std::ranges::any_of(pongs, [](const auto& pong) { return pong.ok(); })) {
      led = absl::Now();
    } else if (peers_.self() < kLeaders) {
      if (authority == nullptr || !Lead(*authority, ahead)) return;
    } else if (has_outcome &&
               (std::ranges::all_of(pongs, is_gone) || absl::Now() - led > kLongestWithoutLeader)) {
      return;
    }
  }
}

bool RegroupService::Lead(Authority& authority, std::span<const int> silent) {
  v1::Round round;
  std::optional<absl::Status> outcome;
  {
    const absl::MutexLock lock(mutex_);
    round = round_;
    // Read the outcome before the pings, so that they show any loss of a host that has caused it.
    outcome = outcome_;
  }
  std::vector<int> lost(round.lost_hosts().begin(), round.lost_hosts().end());
  lost.insert(lost.end(), silent.begin(), silent.end());
  const std::vector<int> hosts = peers_.AllBut(lost);
  const Pongs pongs = PingEach(hosts, /*job_has_ended=*/true);
  for (size_t index = 0; index < hosts.size(); ++index) {
    if (!pongs[index].ok()) lost.push_back(hosts[index]);
  }
  // If this host has missed its own ping it is slow itself, and the others' silence says nothing.
  if (std::ranges::count(lost, peers_.self()) > 0) return true;
  const bool has_new_loss = std::ssize(lost) > round.lost_hosts_size();
  const std::vector<uint64_t> snapshots =
      has_new_loss ? Rebuildable(hosts, pongs, lost, peers_.count()) : std::vector<uint64_t>();
  // The round under way may yet succeed, if a host is only slow.
  if (snapshots.empty() && !outcome) return true;

  const std::vector<int> left = peers_.AllBut(lost);
  round.set_number(round.number() + 1);
  const auto invitation = authority.TakeOver(round.number(), holdings_.Term());
  // Whatever has closed the rescue, the stand-ins hear of it themselves.
  if (!invitation.ok()) return false;
  if (!invitation->has_value()) return Finish(left, absl::OkStatus());
  if (snapshots.empty()) {
    std::vector<int> ranks;
    for (const int host : lost)
      std::ranges::copy(peers_.at(host).ranks(), std::back_inserter(ranks));
    const absl::Status failure =
        has_new_loss && !outcome->ok()
            ? absl::DataLossError(absl::StrCat("the keepers of ", FormatRanks(ranks),
                                               " were lost, and the others cannot rebuild "
                                               "their snapshots"))
            : *outcome;
    authority.GiveUp(round.number(), failure);
    return Finish(left, failure);
  }
  round.set_invitation(**invitation);
  round.mutable_lost_hosts()->Assign(lost.begin(), lost.end());
  round.mutable_snapshots()->Assign(snapshots.begin(), snapshots.end());
  AskTwice(peers_, left, &Stub::BeginRound, round);
  return true;
}

bool RegroupService::Finish(std::span<const int> hosts, const absl::Status& outcome) {
  peers_.AskEach(hosts, &Stub::Dismiss, [&](int) { return ToProto(outcome); }, kPing);
  return false;
}

grpc::Status RegroupService::Ping(grpc::ServerContext* context, const v1::PingRequest* request,
                                  v1::PingResponse* response) {
  return server_.Serve(context, Access::kWrite, response,
                       [&]() -> absl::StatusOr<v1::PingResponse> {
                         if (request->job_has_ended()) NoteJobEnded();
                         v1::PingResponse pong;
                         for (const uint64_t snapshot : holdings_.Held()) pong.add_held(snapshot);
                         for (const uint64_t snapshot : parity_.WithParity())
                           pong.add_with_parity(snapshot);
                         return pong;
                       });
}

grpc::Status RegroupService::BeginRound(grpc::ServerContext* context, const v1::Round* request,
                                        v1::Done* response) {
  return server_.Serve(context, Access::kWrite, response, [&]() -> absl::StatusOr<v1::Done> {
    {
      const absl::MutexLock lock(mutex_);
      if (final_ || request->number() <= round_.number()) return v1::Done();
      has_job_ended_ = true;
      round_ = *request;
      outcome_.reset();
    }
    begin_(*request);
    return v1::Done();
  });
}

grpc::Status RegroupService::Dismiss(grpc::ServerContext* context, const v1::Status* request,
                                     v1::Done* response) {
  return server_.Serve(context, Access::kWrite, response, [&]() -> absl::StatusOr<v1::Done> {
    const absl::MutexLock lock(mutex_);
    has_job_ended_ = true;
    final_ = final_.value_or(FromProto(*request));
    return v1::Done();
  });
}

}  // namespace tiepoint
