#include "client/save/prefetched_memory.h"

#include <future>
#include <span>

#include "base/status_macros.h"

namespace tiepoint {

absl::Status PrefetchedMemory::Write(int64_t /*offset*/, std::span<const std::byte> /*in*/) {
  return absl::InternalError("a save does not write to its source");
}

absl::StatusOr<std::span<std::byte>> PrefetchedMemory::Pinned(int64_t size) {
  if (std::ssize(reads_.ring.bytes()) < size) {
    TP_ASSIGN_OR_RETURN(reads_.ring, Mapping::Create(size));
  }
  return reads_.ring.bytes();
}

absl::Status PrefetchedMemory::StartRead(int64_t offset, std::span<std::byte> out) {
  reads_.by_buffer[out.data()] =
      std::async(std::launch::async, &PrefetchedMemory::Read, this, offset, out);
  return absl::OkStatus();
}

absl::Status PrefetchedMemory::AwaitRead(std::span<std::byte> out) {
  return reads_.by_buffer.extract(out.data()).mapped().get();
}

}  // namespace tiepoint
