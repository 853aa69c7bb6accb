#include "keeper/peers/peers.h"

#include "base/parallel.h"

namespace tiepoint {

void Peers::Meet(std::vector<v1::Keeper> keepers, const std::string& own_token) {
  const absl::MutexLock lock(mutex_);
  keepers_ = std::move(keepers);
  self_ = static_cast<int>(std::ranges::find(keepers_, own_token, &v1::Keeper::token) -
                           keepers_.begin());
}

int Peers::count() const {
  const absl::MutexLock lock(mutex_);
  return static_cast<int>(keepers_.size());
}

int Peers::self() const {
  const absl::MutexLock lock(mutex_);
  return self_;
}

v1::Keeper Peers::at(int host) const {
  const absl::MutexLock lock(mutex_);
  return host >= 0 && host < std::ssize(keepers_) ? keepers_[host] : v1::Keeper();
}

std::vector<int> Peers::AllBut(std::span<const int> hosts) const {
  std::vector<int> others;
  for (int host = 0, end = count(); host < end; ++host) {
    if (std::ranges::count(hosts, host) == 0) others.push_back(host);
  }
  return others;
}

absl::Status Peers::WithContext(
    int host, Way way, const void* group,
    absl::FunctionRef<void(const Connection&, grpc::ClientContext&)> call) {
  grpc::ClientContext context;
  Connection connection;
  {
    const absl::MutexLock lock(mutex_);
    if (is_stopped_) return absl::CancelledError("the keeper is ending");
    if (host < 0 || host >= std::ssize(keepers_))
      return absl::InvalidArgumentError("the job has no such host");
    const std::pair key(host, way.is_bulky);
    if (!connections_.contains(key)) {
      TP_ASSIGN_OR_RETURN(connection, ConnectToKeeper(keepers_[host]));
      connections_.emplace(key, connection);
    }
    connection = connections_.at(key);
    under_way_[&context] = group;
  }
  call(connection, context);
  const absl::MutexLock lock(mutex_);
  under_way_.erase(&context);
  return absl::OkStatus();
}

void Peers::FanOut(size_t count, const void* group, const Poll& poll,
                   absl::FunctionRef<void(size_t)> call) {
  constexpr size_t kMostAtOnce = 1024;
  if (count == 0) return;
  const auto call_one = [&](size_t index, int) {
    call(index);
    return absl::OkStatus();
  };
  // This never fails, so that ParallelFor goes on calling it, and later calls are cancelled too.
  const auto cancel_if_asked = [&] {
    if (!poll || poll().ok()) return absl::OkStatus();
    const absl::MutexLock lock(mutex_);
    for (const auto& [context, own] : under_way_) {
      if (own == group) context->TryCancel();
    }
    return absl::OkStatus();
  };
  ParallelFor(count, static_cast<int>(std::min(count, kMostAtOnce)), call_one, cancel_if_asked)
      .IgnoreError();
}

void Peers::Stop() {
  const absl::MutexLock lock(mutex_);
  is_stopped_ = true;
  for (const auto& [context, group] : under_way_) context->TryCancel();
}

}  // namespace tiepoint
