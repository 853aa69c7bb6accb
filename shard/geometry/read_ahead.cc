#include "shard/geometry/read_ahead.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/status_macros.h"

namespace tiepoint {

ReadAhead::Read ReadAhead::ReadOf(const View& view, ByteRange step) {
  const int64_t begin = view.runs.AddressOf(step.begin);
  return {DeviceMemory::Of(view.memory), {begin, begin + step.size()}};
}

std::span<std::byte> ReadAhead::Buffer(size_t slot) const {
  return ring_.subspan(slot * kLongestStep, slots_[slot].value_or(Read()).bytes.size());
}

absl::Status ReadAhead::Start(size_t slot, const Read& read) {
  slots_[slot] = read;
  return read.memory->StartRead(read.bytes.begin, Buffer(slot));
}

absl::StatusOr<std::span<std::byte>> ReadAhead::Take(const View& view, ByteRange step) {
  const Read read = ReadOf(view, step);
  if (ring_.empty()) {
    TP_ASSIGN_OR_RETURN(ring_, read.memory->Pinned(std::ssize(slots_) * kLongestStep));
  }
  size_t slot = std::ranges::find(slots_, read) - slots_.begin();
  if (slot == slots_.size()) {
    slot = 0;
    if (const auto found = std::ranges::find(expected_, read); found != expected_.end()) {
      expected_.erase(found);
    }
    TP_RETURN_IF_ERROR(Start(slot, read));
  }
  for (size_t other = 1; other < slots_.size() && !expected_.empty(); ++other) {
    if (slots_[other]) continue;
    TP_RETURN_IF_ERROR(Start(other, expected_.front()));
    expected_.pop_front();
  }
  const std::span<std::byte> bytes = Buffer(slot);
  slots_[slot].reset();
  TP_RETURN_IF_ERROR(read.memory->AwaitRead(bytes));
  return bytes;
}

ReadAhead::~ReadAhead() {
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    if (const std::optional<Read>& read = slots_[slot]) {
      read->memory->AwaitRead(Buffer(slot)).IgnoreError();
    }
  }
}

}  // namespace tiepoint
