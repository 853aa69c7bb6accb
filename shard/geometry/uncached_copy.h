#ifndef TIEPOINT_SHARD_GEOMETRY_UNCACHED_COPY_H_
#define TIEPOINT_SHARD_GEOMETRY_UNCACHED_COPY_H_

#include <cstddef>
#include <cstdint>
#include <span>

namespace tiepoint {

// A memcpy for bytes that will not be read soon. An ordinary store first fetches its cache line,
// which is half as much memory traffic again. The C library avoids that only above a size that can
// exceed any one tensor's: 192 MiB on some EPYCs.
void CopyUncached(std::span<const std::byte> from, std::byte* to);

// The same for runs that lie evenly apart, such as a rank's columns, and are to lie one after the
// other. Other threads may see the bytes only once it is destroyed.
class UncachedGather {
 public:
  explicit UncachedGather(std::byte* to) : to_(to) {}
  UncachedGather(const UncachedGather&) = delete;
  UncachedGather& operator=(const UncachedGather&) = delete;
  ~UncachedGather();

  void Append(std::span<const std::byte> run);

 private:
  std::byte* to_;
  uintptr_t last_run_ = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_GEOMETRY_UNCACHED_COPY_H_
