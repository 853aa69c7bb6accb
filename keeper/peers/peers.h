#ifndef TIEPOINT_KEEPER_PEERS_PEERS_H_
#define TIEPOINT_KEEPER_PEERS_PEERS_H_

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/memory/keeper_calls.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// The keepers of one job, this one included. A *host* is a position among them. Threads may share
// it.
class Peers {
 public:
  // How a call is made.
  struct Way {
    absl::Duration limit;
    // The call gets a separate connection, so that no short call queues behind it.
    bool is_bulky = false;
  };
  using Poll = std::function<absl::Status()>;

  // Once, before all else. This keeper is the one with `own_token`.
  void Meet(std::vector<v1::Keeper> keepers, const std::string& own_token);

  int count() const;
  int self() const;
  v1::Keeper at(int host) const;
  std::vector<int> AllBut(std::span<const int> hosts) const;

  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Ask(int host, KeeperMethod<Stub, Request, Response> method,
                               const Request& request, Way way, const void* group = nullptr) {
    absl::StatusOr<Response> response;
    TP_RETURN_IF_ERROR(
        WithContext(host, way, group, [&](const Connection& to, grpc::ClientContext& context) {
          response = CallKeeper(to, context, method, request, way.limit);
        }));
    return response;
  }

  // Asks all at once, each what `request_for(host)` gives. A failure of `poll`, which is called
  // about every 50 ms, cancels the calls.
  template <typename Stub, typename Request, typename Response, typename RequestFor>
  std::vector<absl::StatusOr<Response>> AskEach(std::span<const int> hosts,
                                                KeeperMethod<Stub, Request, Response> method,
                                                RequestFor request_for, Way way,
                                                const Poll& poll = nullptr) {
    std::vector<absl::StatusOr<Response>> responses(hosts.size(), absl::CancelledError(""));
    FanOut(hosts.size(), &responses, poll, [&](size_t index) {
      responses[index] = Ask(hosts[index], method, request_for(hosts[index]), way, &responses);
    });
    return responses;
  }

  // Cancels the calls under way, and all later ones.
  void Stop();

 private:
  absl::Status WithContext(int host, Way way, const void* group,
                           absl::FunctionRef<void(const Connection&, grpc::ClientContext&)> call);
  void FanOut(size_t count, const void* group, const Poll& poll,
              absl::FunctionRef<void(size_t)> call);

  mutable absl::Mutex mutex_;
  std::vector<v1::Keeper> keepers_ ABSL_GUARDED_BY(mutex_);
  int self_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<std::pair<int, bool>, Connection> connections_ ABSL_GUARDED_BY(mutex_);
  // The calls under way, each with its group. A group's calls are cancelled together.
  std::map<grpc::ClientContext*, const void*> under_way_ ABSL_GUARDED_BY(mutex_);
  bool is_stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

// All the responses, or the first failure among them.
template <typename Response>
absl::Status FailureAmong(const std::vector<absl::StatusOr<Response>>& responses) {
  absl::Status status;
  for (const absl::StatusOr<Response>& response : responses) status.Update(response.status());
  return status;
}

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_PEERS_PEERS_H_
