#include "server/transfer.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "shard/checksum.h"
#include "shard/status_macros.h"
#include "store/parallel.h"

namespace tiepoint {
namespace {

void SendAsk(Transfer::RankOutbox& outbox, const v1::Ask& ask) {
  v1::TransferResponse response;
  *response.mutable_ask() = ask;
  outbox.Send(std::move(response));
}

}  // namespace

Transfer::Transfer(const ServerOptions& options, std::shared_ptr<const SavePlan> plan,
                   std::vector<WindowPlace> places, std::string staging, const WindowPool& pool)
    : options_(options),
      plan_(std::move(plan)),
      places_(std::move(places)),
      staging_(std::move(staging)),
      pool_(pool.memory().bytes().data()),
      files_(plan_->files.files.size()),
      segments_(places_.size()),
      most_filling_(std::max<int>(2, std::thread::hardware_concurrency())),
      slots_(pool.windows()),
      unfilled_(std::ssize(places_)) {
  offer_.mutable_pool()->set_socket(pool.memory().socket_name());
  offer_.mutable_pool()->set_secret(pool.memory().secret());
  for (const WindowPlace& place : places_) ++files_[place.file].windows_left;
  for (const PlannedFile& file : plan_->files.files) {
    const int64_t blocks = (file.size + options.block_size - 1) / options.block_size;
    written_.push_back(
        {std::vector<uint64_t>(blocks), std::vector<uint64_t>(file.placements.size())});
  }
}

absl::StatusOr<std::vector<WrittenFile>> Transfer::Run() {
  const absl::Status status =
      ParallelFor(places_.size(), static_cast<int>(slots_.size()), [&](size_t number, int slot) {
        const absl::Status result = WriteWindow(static_cast<int64_t>(number), slot);
        if (!result.ok()) Cancel(result);
        return result;
      });
  files_.clear();
  TP_RETURN_IF_ERROR(status);
  for (size_t number = 0; number < places_.size(); ++number) {
    for (const SegmentChecksum& segment : segments_[number]) {
      uint64_t& checksum = written_[places_[number].file].placements[segment.placement];
      checksum = JoinChecksums(checksum, segment.checksum, segment.size);
    }
  }
  return std::move(written_);
}

absl::Status Transfer::WriteWindow(int64_t number, int slot) {
  const WindowPlace& place = places_[number];
  const int64_t pool_offset = slot * options_.window_size;
  Window window(*plan_, number, place, pool_ + pool_offset, pool_offset);
  TP_RETURN_IF_ERROR(Fill(window, number, slots_[slot]));
  TP_RETURN_IF_ERROR(
      window.Check(options_.block_size, written_[place.file].blocks, segments_[number]));
  return Store(place, window);
}

absl::Status Transfer::Fill(Window& window, int64_t number, Slot& slot) {
  const auto may_start = [&] {
    return (number == started_ && filling_ < most_filling_) || !failure_.ok();
  };
  const absl::MutexLock lock(mutex_, absl::Condition(&may_start));
  TP_RETURN_IF_ERROR(failure_);
  ++started_;
  ++filling_;
  slot.window = number;
  const absl::Cleanup vacate = [&] {
    slot = {};
    --filling_;
  };
  for (const auto& [rank, ask] : window.asks()) {
    slot.awaited[rank] = &ask;
    if (const auto found = ranks_.find(rank); found != ranks_.end()) SendAsk(*found->second, ask);
  }
  const auto has_news = [&] { return !slot.answers.empty() || !failure_.ok(); };
  while (!slot.awaited.empty() || !slot.answers.empty()) {
    mutex_.Await(absl::Condition(&has_news));
    TP_RETURN_IF_ERROR(failure_);
    auto [rank, answer] = std::move(slot.answers.front());
    slot.answers.pop_front();
    mutex_.unlock();
    const absl::Status accepted = window.Accept(rank, answer);
    answer.Clear();
    mutex_.lock();
    TP_RETURN_IF_ERROR(accepted);
  }
  if (--unfilled_ == 0) DismissRanks();
  return absl::OkStatus();
}

absl::Status Transfer::Store(const WindowPlace& place, const Window& window) {
  const PlannedFile& planned = plan_->files.files[place.file];
  OpenFile& open = files_[place.file];
  {
    const absl::MutexLock lock(open.mutex);
    if (open.file == nullptr) {
      TP_ASSIGN_OR_RETURN(open.file,
                          options_.storage->Create(JoinPath(staging_, planned.path), planned.size));
    }
  }
  TP_RETURN_IF_ERROR(open.file->WriteAt(place.range.begin, window.bytes()));
  bytes_written_ += place.range.size();
  const absl::MutexLock lock(open.mutex);
  return --open.windows_left == 0 ? open.file->Finish() : absl::OkStatus();
}

void Transfer::Cancel(const absl::Status& cause) {
  const absl::MutexLock lock(mutex_);
  failure_.Update(cause);
  DismissRanks();
}

void Transfer::DismissRanks() {
  for (const auto& [rank, outbox] : ranks_) outbox->Close(absl::OkStatus());
  ranks_.clear();
}

void Transfer::Attach(int rank, const std::shared_ptr<RankOutbox>& outbox) {
  const absl::MutexLock lock(mutex_);
  if (unfilled_ == 0 || !failure_.ok()) return outbox->Close(absl::OkStatus());
  if (const auto old = std::exchange(ranks_[rank], outbox)) {
    old->Close(absl::AbortedError("the rank has attached again"));
  }
  outbox->Send(offer_);
  for (const Slot& slot : slots_) {
    if (const auto found = slot.awaited.find(rank); found != slot.awaited.end()) {
      SendAsk(*outbox, *found->second);
    }
  }
}

void Transfer::Deliver(int rank, v1::Answer answer) {
  const absl::MutexLock lock(mutex_);
  for (Slot& slot : slots_) {
    if (slot.window == answer.window() && slot.awaited.erase(rank) > 0) {
      slot.answers.emplace_back(rank, std::move(answer));
      return;
    }
  }
}

std::vector<int> Transfer::AwaitedRanks() const {
  const absl::MutexLock lock(mutex_);
  std::set<int> ranks;
  for (const Slot& slot : slots_) {
    for (const auto& [rank, ask] : slot.awaited) ranks.insert(rank);
  }
  return {ranks.begin(), ranks.end()};
}

}  // namespace tiepoint
