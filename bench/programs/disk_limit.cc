#include "bench/programs/disk_limit.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <random>
#include <string>

#include "absl/time/clock.h"
#include "base/parallel.h"
#include "base/posix.h"
#include "base/status_macros.h"

namespace tiepoint::bench {
namespace {

constexpr int64_t kChunk = 4 << 20;

absl::StatusOr<absl::Duration> Time(const std::string& path, int64_t bytes, int threads,
                                    bool write) {
  TP_ASSIGN_OR_RETURN(const Mapping buffers, Mapping::Create(threads * kChunk));
  // Not zeros, which a virtual disk may skip.
  std::mt19937_64 random(std::random_device{}());
  for (int64_t at = 0; at < std::ssize(buffers.bytes()); at += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(&buffers.bytes()[at], &word, sizeof(word));
  }
  const int64_t chunks = (bytes + kChunk - 1) / kChunk;

  const absl::Time start = absl::Now();
  const Descriptor fd(
      open(path.c_str(), O_DIRECT | (write ? O_WRONLY | O_CREAT | O_EXCL : O_RDONLY), 0600));
  if (!fd.valid()) return StorageError(errno, "open", path);
  if (write && fallocate(fd.get(), 0, 0, chunks * kChunk) != 0)
    return StorageError(errno, "reserve", path);
  TP_RETURN_IF_ERROR(ParallelFor(chunks, threads, [&](size_t chunk, int thread) {
    std::byte* buffer = &buffers.bytes()[thread * kChunk];
    const auto offset = static_cast<off_t>(chunk * kChunk);
    const ssize_t moved =
        write ? pwrite(fd.get(), buffer, kChunk, offset) : pread(fd.get(), buffer, kChunk, offset);
    return moved > 0 ? absl::OkStatus() : StorageError(moved == 0 ? ENODATA : errno, "use", path);
  }));
  if (write && fsync(fd.get()) != 0) return StorageError(errno, "sync", path);
  return absl::Now() - start;
}

}  // namespace

absl::StatusOr<absl::Duration> TimeDirectWrite(const std::string& path, int64_t bytes,
                                               int threads) {
  return Time(path, bytes, threads, /*write=*/true);
}

absl::StatusOr<absl::Duration> TimeDirectRead(const std::string& path, int64_t bytes, int threads) {
  return Time(path, bytes, threads, /*write=*/false);
}

}  // namespace tiepoint::bench
