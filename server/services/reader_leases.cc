#include "server/services/reader_leases.h"

#include <cstddef>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "rpc/protocol.h"
#include "store/catalogue/holds.h"

namespace tiepoint {

ReaderLeases::~ReaderLeases() {
  const auto all_gone = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return leases_.empty(); };
  std::jthread last;
  const absl::MutexLock lock(mutex_, absl::Condition(&all_gone));
  last = std::move(last_ended_);
}

absl::Status ReaderLeases::Add(const Key& key, const ReaderOutbox& reader) {
  constexpr size_t kMostCheckpoints = 4096;
  TP_ASSIGN_OR_RETURN(Catalogue run, runs_.Open(std::get<0>(key)));
  const absl::MutexLock lock(mutex_);
  if (leases_.size() >= kMostCheckpoints && !leases_.contains(key)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the limit of ", kMostCheckpoints, " open checkpoints has been reached"));
  }
  const auto [entry, is_new] = leases_.try_emplace(key);
  Shared& shared = entry->second;
  shared.readers.insert(reader);
  if (shared.taken) reader->Send(*shared.taken);
  if (is_new) shared.thread = std::jthread(&ReaderLeases::Keep, this, key, std::move(run));
  return absl::OkStatus();
}

void ReaderLeases::Remove(const Key& key, const ReaderOutbox& reader) {
  const absl::MutexLock lock(mutex_);
  Shared& shared = leases_.at(key);
  shared.readers.erase(reader);
  shared.leaving.insert(reader);
}

void ReaderLeases::Keep(const Key& key, const Catalogue& run) {
  for (;;) {
    const auto& [unused, id, name, after, count] = key;
    std::unique_ptr<Lease> lease = count > 0 ? HoldAfter(run, after, count) : Hold(run, id, name);
    std::set<ReaderOutbox> last;
    {
      const absl::MutexLock lock(mutex_);
      Shared& shared = leases_.at(key);
      v1::HoldResponse& response = shared.taken.emplace();
      response.set_unprotected(lease == nullptr);
      for (const ReaderOutbox& reader : shared.readers) reader->Send(response);
      const auto has_left = [&] { return !shared.leaving.empty(); };
      for (;;) {
        mutex_.Await(absl::Condition(&has_left));
        last = std::exchange(shared.leaving, {});
        if (shared.readers.empty()) break;
        for (const ReaderOutbox& reader : last) reader->Close(absl::OkStatus());
      }
      shared.taken.reset();
    }
    lease.reset();
    for (const ReaderOutbox& reader : last) reader->Close(absl::OkStatus());
    std::jthread earlier;
    const absl::MutexLock lock(mutex_);
    Shared& shared = leases_.at(key);
    if (!shared.readers.empty() || !shared.leaving.empty()) continue;
    earlier = std::exchange(last_ended_, std::move(shared.thread));
    leases_.erase(key);
    return;
  }
}

ReaderLeases::Stream::~Stream() {
  if (key_) leases_.Remove(*key_, outbox_);
}

absl::Status ReaderLeases::Stream::Receive(v1::HoldRequest request) {
  if (key_) {
    leases_.Remove(*std::exchange(key_, std::nullopt), outbox_);
    return absl::OkStatus();
  }
  TP_RETURN_IF_ERROR(CheckProtocol(request.protocol(), "this reader", "the daemon"));
  Key key(request.run(), request.id(), request.name(), request.after(), request.count());
  TP_RETURN_IF_ERROR(leases_.Add(key, outbox_));
  key_ = std::move(key);
  return absl::OkStatus();
}

}  // namespace tiepoint
