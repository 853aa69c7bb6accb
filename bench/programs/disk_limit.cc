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

// Reads `from` and writes `to`, unless they are empty.
absl::StatusOr<absl::Duration> Time(const std::string& from, const std::string& to, int64_t bytes,
                                    int threads) {
  TP_ASSIGN_OR_RETURN(const Mapping buffers, Mapping::Create(threads * kChunk));
  // Not zeros, which a virtual disk may skip.
  std::mt19937_64 random(std::random_device{}());
  for (int64_t at = 0; at < std::ssize(buffers.bytes()); at += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(&buffers.bytes()[at], &word, sizeof(word));
  }
  const int64_t chunks = (bytes + kChunk - 1) / kChunk;

  const absl::Time start = absl::Now();
  const Descriptor in(from.empty() ? -1 : open(from.c_str(), O_DIRECT | O_RDONLY));
  if (!from.empty() && !in.valid()) return StorageError(errno, "open", from);
  const Descriptor out(to.empty() ? -1
                                  : open(to.c_str(), O_DIRECT | O_WRONLY | O_CREAT | O_EXCL, 0600));
  if (!to.empty() && (!out.valid() || fallocate(out.get(), 0, 0, chunks * kChunk) != 0))
    return StorageError(errno, "create", to);
  TP_RETURN_IF_ERROR(ParallelFor(chunks, threads, [&](size_t chunk, int thread) {
    std::byte* buffer = &buffers.bytes()[thread * kChunk];
    const auto offset = static_cast<off_t>(chunk * kChunk);
    errno = ENODATA;
    if (in.valid() && pread(in.get(), buffer, kChunk, offset) <= 0)
      return StorageError(errno, "read", from);
    if (out.valid() && pwrite(out.get(), buffer, kChunk, offset) <= 0)
      return StorageError(errno, "write", to);
    return absl::OkStatus();
  }));
  if (out.valid() && fsync(out.get()) != 0) return StorageError(errno, "sync", to);
  return absl::Now() - start;
}

}  // namespace

absl::StatusOr<absl::Duration> TimeDirectWrite(const std::string& path, int64_t bytes,
                                               int threads) {
  return Time("", path, bytes, threads);
}

absl::StatusOr<absl::Duration> TimeDirectCopy(const std::string& from, const std::string& path,
                                              int64_t bytes, int threads) {
  return Time(from, path, bytes, threads);
}

absl::StatusOr<absl::Duration> TimeDirectRead(const std::string& path, int64_t bytes, int threads) {
  return Time(path, "", bytes, threads);
}

}  // namespace tiepoint::bench
