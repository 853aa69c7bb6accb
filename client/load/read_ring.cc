#include "client/load/read_ring.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <limits>
#include <span>
#include <utility>

namespace tiepoint {
namespace {

// One for each of a rank's threads, and as many again so that the ranks need not keep in step.
constexpr int kSlots = 24;

// The state of a chunk. kInSlot + N means that the chunk lies in slot N.
constexpr uint32_t kUnread = 0;
constexpr uint32_t kBeingRead = 1;
constexpr uint32_t kEachForItself = 2;
constexpr uint32_t kInSlot = 3;

using Word = std::atomic<uint32_t>;

// std::atomic::wait has no timeout, and does not work across processes. False after `limit`.
bool AwaitChange(Word& word, uint32_t seen, absl::Duration limit) {
  const timespec timeout = absl::ToTimespec(limit);
  return syscall(SYS_futex, &word, FUTEX_WAIT, seen, &timeout) == 0 || errno != ETIMEDOUT;
}

void Wake(Word& word) { syscall(SYS_futex, &word, FUTEX_WAKE, std::numeric_limits<int>::max()); }

void RaiseTo(Word& word, int64_t least) {
  for (uint32_t seen = word; seen < least && !word.compare_exchange_weak(seen, least);) {
  }
}

}  // namespace

struct ReadRing::Board {
  Word changes;  // counts changes of the slots, to wake the ranks that wait for a slot
  // Each slot's chunk, plus one. 0 if it is free.
  std::array<std::atomic<int64_t>, kSlots> holds;
};

struct ReadRing::Chunk {
  Word state;
  Word users;  // the ranks that need the chunk and are not yet done with it
  // The range that covers all users' needs: the distance from its beginning to the chunk's end, and
  // its end.
  Word reach_back;
  Word end;
};

int64_t ReadRing::MemoryFor(const ChunkNeeds& needs) {
  return (kSlots * needs.size) + int64_t{sizeof(Board)} + (needs.count * int64_t{sizeof(Chunk)});
}

ReadRing::ReadRing(std::span<std::byte> memory, ChunkNeeds needs, absl::Duration patience)
    : needs_(std::move(needs)),
      patience_(patience),
      slots_(memory.first(kSlots * needs_.size)),
      board_(*reinterpret_cast<Board*>(&memory[slots_.size()])),
      chunks_(reinterpret_cast<Chunk*>(&board_ + 1), needs_.count),
      is_released_(needs_.needs.size()) {
  for (const auto& [number, range] : needs_.needs) {
    ++chunks_[number].users;
    RaiseTo(chunks_[number].reach_back, needs_.size - range.begin);
    RaiseTo(chunks_[number].end, range.end);
  }
}

ReadRing::~ReadRing() {
  for (size_t need = 0; need < is_released_.size(); ++need) Release(need);
}

absl::Status ReadRing::Use(size_t need,
                           absl::FunctionRef<absl::Status(ByteRange, std::span<std::byte>)> read,
                           absl::FunctionRef<absl::Status(std::span<const std::byte>)> use) {
  const int64_t number = needs_.needs[need].chunk;
  Chunk& chunk = chunks_[number];
  const auto is_next = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return claimed_ == need; };
  mutex_.LockWhen(absl::Condition(&is_next));
  const int claimed = Claim(number);
  ++claimed_;
  mutex_.unlock();
  if (claimed >= 0) {
    const ByteRange range{needs_.size - chunk.reach_back, chunk.end};
    // After a failure, each rank finds out for itself whether its own bytes are concerned.
    const bool is_read = read(range, BytesOf(claimed).subspan(range.begin, range.size())).ok();
    chunk.state = is_read ? kInSlot + claimed : kEachForItself;
    Wake(chunk.state);
    if (!is_read) FreeSlot(claimed);
  }
  const int slot = AwaitFilled(chunk);
  if (slot < 0) Release(need);
  const absl::Status status = use(slot < 0 ? std::span<std::byte>() : BytesOf(slot));
  Release(need);
  return status;
}

int ReadRing::Claim(int64_t number) {
  Word& state = chunks_[number].state;
  const auto is_not_later = [&](const std::atomic<int64_t>& held) { return held <= number + 1; };
  for (uint32_t changes = board_.changes; state == kUnread && changes != gave_up_at_;
       changes = board_.changes) {
    uint32_t unread = kUnread;
    if (const int slot = TakeSlot(number); slot >= 0) {
      const bool is_ours = state.compare_exchange_strong(unread, kBeingRead);
      // Others may be waiting for a slot for this same chunk.
      is_ours ? NoteChange() : FreeSlot(slot);
      return is_ours ? slot : -1;
    }
    if (std::ranges::none_of(board_.holds, is_not_later)) {
      // Later chunks fill all slots, and may be waiting for this very rank. To avoid a deadlock,
      // each rank reads this chunk for itself.
      state.compare_exchange_strong(unread, kEachForItself);
    } else if (!AwaitChange(board_.changes, changes, patience_)) {
      gave_up_at_ = changes;
    }
  }
  return -1;
}

int ReadRing::AwaitFilled(Chunk& chunk) {
  for (uint32_t changes = board_.changes; chunk.state == kBeingRead && changes != gave_up_at_;
       changes = board_.changes) {
    if (!AwaitChange(chunk.state, kBeingRead, patience_) && board_.changes == changes)
      gave_up_at_ = changes;
  }
  const uint32_t state = chunk.state;
  return state < kInSlot ? -1 : static_cast<int>(state - kInSlot);
}

int ReadRing::TakeSlot(int64_t number) {
  for (int slot = 0; slot < kSlots; ++slot) {
    int64_t free = 0;
    if (board_.holds[slot].compare_exchange_strong(free, number + 1)) return slot;
  }
  return -1;
}

void ReadRing::FreeSlot(int slot) {
  board_.holds[slot] = 0;
  NoteChange();
}

void ReadRing::NoteChange() {
  ++board_.changes;
  Wake(board_.changes);
}

void ReadRing::Release(size_t need) {
  if (is_released_[need].exchange(true)) return;
  Chunk& chunk = chunks_[needs_.needs[need].chunk];
  if (--chunk.users == 0 && chunk.state >= kInSlot)
    FreeSlot(static_cast<int>(chunk.state - kInSlot));
}

std::span<std::byte> ReadRing::BytesOf(int slot) const {
  return slots_.subspan(slot * needs_.size, needs_.size);
}

}  // namespace tiepoint
