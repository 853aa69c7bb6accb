#include "server/coordinator/writer_registry.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/posix.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "rpc/pace.h"
#include "rpc/protocol.h"
#include "rpc/wire.h"
#include "store/names.h"
#include "store/shared_file_probe.h"

namespace tiepoint {
namespace {

constexpr size_t kMostWriters = 16384;

// Puts the host of `peer`, such as "ipv6:%5B::1%5D:80", into an address that has none.
absl::StatusOr<std::string> Complete(const std::string& address, std::string_view peer) {
  if (!address.starts_with(':')) {
    TP_RETURN_IF_ERROR(Address::Parse(address).status());
    return address;
  }
  peer = peer.substr(0, peer.rfind(':')).substr(peer.find(':') + 1);
  TP_ASSIGN_OR_RETURN(
      const Address seen,
      Address::Parse(absl::StrReplaceAll(peer, {{"%5B", "["}, {"%5D", "]"}}) + address));
  // A writer seen on loopback is on the coordinator's host. Its address stays without a host, so
  // that each rank uses its own name for the coordinator's.
  return seen.IsLoopback() ? address : seen.ToString();
}

}  // namespace

WriterRegistry::WriterRegistry(const ServerOptions& options, Writer& own) : options_(options) {
  if (!options.writes) return;
  auto writer = std::make_shared<WriterHandle>("", HostId());
  writer->send = [&own,
                  notify = ShareWriter::Notify([this, from = writer.get()](v1::EnlistRequest note) {
                    Route(from, std::move(note));
                  })](v1::EnlistResponse order) { own.TakeOrder(std::move(order), notify); };
  members_[writer.get()] = {writer};
}

WriterRegistry::Writers WriterRegistry::Present() const {
  const absl::MutexLock lock(mutex_);
  Writers writers;
  for (const auto& [handle, member] : members_) writers.push_back(member.writer);
  std::ranges::sort(writers, {}, [&](const auto& writer) ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return members_.at(writer.get()).arrival;
  });
  return writers;
}

absl::Duration WriterRegistry::BeatAmong(size_t writers) {
  return IntervalAmong(static_cast<int64_t>(writers), absl::Milliseconds(250));
}

absl::Duration WriterRegistry::Grace() const {
  const absl::MutexLock lock(mutex_);
  return grace_;
}

void WriterRegistry::Subscribe(const std::string& attempt, const Writers& writers,
                               Subscriber subscriber) {
  const absl::MutexLock lock(mutex_);
  for (const auto& writer : writers) {
    if (!members_.contains(writer.get())) subscriber(writer.get(), nullptr);
  }
  subscribers_[attempt] = std::move(subscriber);
}

void WriterRegistry::Unsubscribe(const std::string& attempt) {
  const absl::MutexLock lock(mutex_);
  subscribers_.erase(attempt);
}

void WriterRegistry::Forget(const std::string& job) const {
  v1::EnlistResponse order;
  order.set_forget(job);
  for (const auto& writer : Present()) writer->send(order);
}

void WriterRegistry::Route(const WriterHandle* from, v1::EnlistRequest note) {
  const absl::MutexLock lock(mutex_);
  const auto member = members_.find(from);
  if (member == members_.end()) return;
  member->second.silent = absl::ZeroDuration();
  if (const auto found = subscribers_.find(note.attempt()); found != subscribers_.end()) {
    found->second(from, &note);
  }
}

void WriterRegistry::Tick(absl::Duration elapsed) {
  const absl::MutexLock lock(mutex_);
  for (auto& [handle, member] : members_) member.silent += elapsed;
  LoseIf([grace = grace_](const Member& member) { return member.silent > grace; });
}

void WriterRegistry::Stop() {
  const absl::MutexLock lock(mutex_);
  stopped_ = true;
  LoseIf([](const Member&) { return true; });
}

void WriterRegistry::Lose(const WriterHandle* writer) {
  const absl::MutexLock lock(mutex_);
  LoseIf([&](const Member& member) { return member.writer.get() == writer; });
}

void WriterRegistry::LoseIf(const std::function<bool(const Member&)>& lost) {
  absl::erase_if(members_, [&](const auto& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Member& member = entry.second;
    if (member.outbox == nullptr || !lost(member)) return false;
    member.outbox->Close(absl::UnavailableError("the coordinator has given this writer up"));
    for (const auto& [attempt, subscriber] : subscribers_) subscriber(member.writer.get(), nullptr);
    return true;
  });
}

absl::StatusOr<std::string> WriterRegistry::Probe() {
  const absl::MutexLock lock(probe_mutex_);
  Storage& storage = *options_.storage;
  if (probe_ != nullptr && storage.IsLeased(probe_path_).value_or(false)) return probe_path_;
  TP_RETURN_IF_ERROR(storage.MakeDirectories(kProbeFolder));
  TP_ASSIGN_OR_RETURN(const std::vector<std::string> older, storage.List(kProbeFolder));
  for (const std::string& name : older) {
    const std::string path = JoinPath(kProbeFolder, name);
    if (!storage.IsLeased(path).value_or(true)) storage.Remove(path).IgnoreError();
  }
  probe_path_ = JoinPath(kProbeFolder, RandomId());
  TP_ASSIGN_OR_RETURN(probe_, storage.TakeLease(probe_path_));
  return probe_path_;
}

WriterRegistry::Stream::~Stream() {
  {
    const absl::MutexLock lock(mutex_);
    ended_ = true;
  }
  if (examiner_.joinable()) examiner_.join();
  registry_.Lose(writer_.get());
}

absl::Status WriterRegistry::Stream::Greet(const v1::EnlistRequest::Hello& hello) {
  const ServerOptions& options = registry_.options_;
  TP_RETURN_IF_ERROR(CheckProtocol(hello.protocol(), "this writer", "its coordinator"));
  if (hello.window_size() != options.window_size) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the writer does not have the coordinator's kind of store: its windows are of ",
        hello.window_size(), " bytes instead of ", options.window_size));
  }
  TP_ASSIGN_OR_RETURN(std::string address, Complete(hello.address(), peer_));
  writer_ = std::make_shared<WriterHandle>(
      std::move(address), hello.host(),
      [outbox = outbox_](v1::EnlistResponse order) { outbox->Send(std::move(order)); });
  examiner_ = std::thread([this] {
    if (const absl::Status status = Examine(); !status.ok()) outbox_->Close(status);
  });
  return absl::OkStatus();
}

absl::Status WriterRegistry::Stream::Examine() {
  Storage& storage = *registry_.options_.storage;
  v1::EnlistResponse response;
  v1::EnlistResponse::Challenge& challenge = *response.mutable_challenge();
  TP_ASSIGN_OR_RETURN(*challenge.mutable_path(), registry_.Probe());
  challenge.set_root(storage.Locate(""));
  std::unique_ptr<SharedFileProbe> shared;
  if (storage.traits().is_file_system) {
    TP_ASSIGN_OR_RETURN(shared, SharedFileProbe::Begin(storage));
    challenge.set_shared_path(shared->path());
  }
  outbox_->Send(std::move(response));

  {
    const auto has_news = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return proved_ || ended_; };
    const absl::MutexLock lock(mutex_, absl::Condition(&has_news));
    if (ended_) return absl::OkStatus();
  }
  if (shared != nullptr) TP_RETURN_IF_ERROR(shared->Finish());
  shared.reset();
  return Admit();
}

absl::Status WriterRegistry::Stream::Receive(v1::EnlistRequest request) {
  if (writer_ == nullptr) {
    return request.has_hello() ? Greet(request.hello())
                               : absl::InvalidArgumentError("the first message must be a Hello");
  }
  if (request.has_proof()) {
    const absl::MutexLock lock(mutex_);
    proved_ = true;
  } else {
    registry_.Route(writer_.get(), std::move(request));
  }
  return absl::OkStatus();
}

absl::Status WriterRegistry::Stream::Admit() {
  const absl::MutexLock lock(registry_.mutex_);
  if (registry_.stopped_) return absl::UnavailableError("the coordinator is shutting down");
  if (registry_.members_.size() >= kMostWriters) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the limit of ", kMostWriters, " writers has been reached"));
  }
  registry_.members_[writer_.get()] = {writer_, outbox_, ++registry_.arrivals_};
  const size_t count = registry_.members_.size();
  const absl::Duration beat = BeatAmong(count);
  registry_.grace_ = std::max(registry_.grace_, beat * 2.5);
  v1::EnlistResponse response;
  response.mutable_enlisted()->set_beat_ms(absl::ToInt64Milliseconds(beat));
  outbox_->Send(response);
  if (!std::has_single_bit(count)) return absl::OkStatus();
  for (const auto& [handle, member] : registry_.members_) {
    if (member.outbox != nullptr && member.outbox != outbox_) member.outbox->Send(response);
  }
  return absl::OkStatus();
}

}  // namespace tiepoint
