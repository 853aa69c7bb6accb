#ifndef TIEPOINT_BENCH_PROGRAMS_DISK_LIMIT_H_
#define TIEPOINT_BENCH_PROGRAMS_DISK_LIMIT_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace tiepoint::bench {

// What the disk takes for `bytes` when nothing else is done: direct I/O of 4 MiB at a time on
// `threads` threads, from or into buffers that stay in place. A write includes fallocate and fsync,
// and leaves the file.
absl::StatusOr<absl::Duration> TimeDirectWrite(const std::string& path, int64_t bytes, int threads);
// Each thread reads a chunk of `from` and writes it to the new file.
absl::StatusOr<absl::Duration> TimeDirectCopy(const std::string& from, const std::string& path,
                                              int64_t bytes, int threads);
absl::StatusOr<absl::Duration> TimeDirectRead(const std::string& path, int64_t bytes, int threads);

}  // namespace tiepoint::bench

#endif  // TIEPOINT_BENCH_PROGRAMS_DISK_LIMIT_H_
