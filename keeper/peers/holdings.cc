#include "keeper/peers/holdings.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"

namespace tiepoint {

Holdings::~Holdings() {
  for (const auto& [number, rank] : ranks_) rank.memory->FreeAllBut({});
}

void Holdings::Add(int rank, std::shared_ptr<SnapshotMemory> memory, const KeeperSocket& socket) {
  const absl::MutexLock lock(mutex_);
  ranks_[rank] = {std::move(memory), &socket};
}

void Holdings::HangUp(int rank) {
  const absl::MutexLock lock(mutex_);
  ranks_.at(rank).socket = nullptr;
}

void Holdings::TellRanks(const v1::KeeperMessage& message) const {
  const absl::MutexLock lock(mutex_);
  for (const auto& [number, rank] : ranks_) {
    if (rank.socket != nullptr) rank.socket->Send(message).IgnoreError();
  }
}

std::shared_ptr<SnapshotMemory> Holdings::MemoryOf(int rank) const {
  const absl::MutexLock lock(mutex_);
  const auto found = ranks_.find(rank);
  return found == ranks_.end() ? nullptr : found->second.memory;
}

std::vector<uint64_t> Holdings::Held() const {
  const absl::MutexLock lock(mutex_);
  std::map<uint64_t, size_t> holders;
  for (const auto& [number, rank] : ranks_) {
    for (const uint64_t snapshot : rank.memory->Held()) ++holders[snapshot];
  }
  std::vector<uint64_t> held;
  for (const auto& [snapshot, count] : holders) {
    if (snapshot != 0 && count == ranks_.size()) held.push_back(snapshot);
  }
  return held;
}

absl::Status Holdings::CheckHeld(uint64_t snapshot) const {
  return std::ranges::count(Held(), snapshot) > 0
             ? absl::OkStatus()
             : absl::NotFoundError("a rank no longer has the snapshot");
}

int64_t Holdings::Term() const {
  const absl::MutexLock lock(mutex_);
  if (ranks_.empty()) return 0;
  SnapshotMemory& memory = *ranks_.begin()->second.memory;
  const absl::StatusOr<SnapshotImage> image = memory.Read(std::ranges::max(memory.Held()));
  return image.ok() ? image->record.save().term() : 0;
}

void Holdings::AddRebuilt(uint64_t snapshot, int rank, SnapshotImage image) {
  const absl::MutexLock lock(mutex_);
  rebuilt_[snapshot].insert_or_assign(rank, std::move(image));
}

absl::StatusOr<Holdings::Images> Holdings::Read(uint64_t snapshot) const {
  const absl::MutexLock lock(mutex_);
  const auto rebuilt = rebuilt_.find(snapshot);
  Images images = rebuilt == rebuilt_.end() ? Images() : rebuilt->second;
  for (const auto& [number, rank] : ranks_) {
    TP_ASSIGN_OR_RETURN(images[number], rank.memory->Read(snapshot));
  }
  return images;
}

}  // namespace tiepoint
