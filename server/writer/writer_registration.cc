#include "server/writer/writer_registration.h"

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "rpc/client_stream.h"
#include "rpc/protocol.h"
#include "rpc/status.h"
#include "store/shared_file_probe.h"
#include "tiepoint/v1/roster.grpc.pb.h"

namespace tiepoint {

WriterRegistration::WriterRegistration(const ServerOptions& options, Connection coordinator,
                                       Writer& writer)
    : options_(options),
      coordinator_(std::move(coordinator)),
      writer_(writer),
      state_(absl::UnavailableError(absl::StrCat("no answer yet from ", coordinator_.peer()))),
      thread_([this] {
        do {
          Become(Serve());
        } while (IsConnectionLost(state()) &&
                 !stopping_.WaitForNotificationWithTimeout(absl::Milliseconds(100)));
      }) {}

WriterRegistration::~WriterRegistration() {
  stopping_.Notify();
  thread_.join();
}

absl::Status WriterRegistration::state() const {
  const absl::MutexLock lock(mutex_);
  return state_;
}

void WriterRegistration::Become(const absl::Status& state) {
  const absl::MutexLock lock(mutex_);
  const bool changed = std::exchange(state_, state).ok() != state.ok();
  if (!changed || options_.root_is_run || stopping_.HasBeenNotified()) return;
  LOG(INFO) << (state.ok() ? "writing for " + coordinator_.peer() : std::string(state.message()));
}

absl::Status WriterRegistration::Prove(const v1::EnlistResponse::Challenge& challenge) const {
  TP_ASSIGN_OR_RETURN(const bool seen, options_.storage->Exists(challenge.path()));
  if (seen && challenge.shared_path().empty()) return absl::OkStatus();
  if (seen) return SharedFileProbe::WriteSecondHalf(*options_.storage, challenge.shared_path());
  return absl::FailedPreconditionError(absl::StrCat(
      Quote(options_.storage->Locate("")), " is not the store of ", coordinator_.peer(),
      ", which has ", Quote(challenge.root()), "; a writer must see the same files"));
}

absl::Status WriterRegistration::Serve() {
  WakeSignal wake;
  ClientStream<v1::EnlistRequest, v1::EnlistResponse> stream(
      coordinator_.peer(), wake, [&](grpc::ClientContext* context, auto* reactor) {
        coordinator_.Authorize(*context);
        v1::RosterService::Stub(coordinator_.channel()).async()->Enlist(context, reactor);
      });
  using Clock = std::chrono::steady_clock;
  std::atomic<Clock::time_point> last_said;
  const absl::Cleanup give_up = [&] { writer_.Reset(); };
  const ShareWriter::Notify notify = [&](v1::EnlistRequest note) {
    last_said = Clock::now();
    stream.Send(std::move(note));
  };

  const Address& listen = options_.listen;
  const bool everywhere = listen.host == "0.0.0.0" || listen.host == "[::]";
  const bool as_seen = everywhere || !options_.advertised_host.empty();
  v1::EnlistRequest request;
  request.mutable_hello()->set_address(
      Address{as_seen ? options_.advertised_host : listen.host, listen.port}.ToString());
  request.mutable_hello()->set_host(HostId());
  request.mutable_hello()->set_window_size(options_.window_size);
  request.mutable_hello()->set_protocol(kProtocol);
  notify(request);

  for (std::chrono::milliseconds beat(250); !stopping_.HasBeenNotified();) {
    if (Clock::now() - last_said.load() > beat) notify({});
    std::optional<v1::EnlistResponse> order = stream.Receive();
    if (!order) {
      if (const std::optional<absl::Status> end = stream.End()) {
        return end->ok() ? absl::UnavailableError(absl::StrCat(coordinator_.peer(), " hung up"))
                         : *end;
      }
      wake.Wait(absl::Milliseconds(50));
    } else if (order->has_challenge()) {
      TP_RETURN_IF_ERROR(Prove(order->challenge()));
      request.mutable_proof();
      notify(request);
    } else if (order->has_enlisted()) {
      beat = std::chrono::milliseconds(order->enlisted().beat_ms());
      Become(absl::OkStatus());
    } else {
      writer_.TakeOrder(*std::move(order), notify);
    }
  }
  return absl::CancelledError("the writer is stopping");
}

}  // namespace tiepoint
