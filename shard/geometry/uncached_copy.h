#ifndef TIEPOINT_SHARD_GEOMETRY_UNCACHED_COPY_H_
#define TIEPOINT_SHARD_GEOMETRY_UNCACHED_COPY_H_

#include <cstddef>
#include <span>

namespace tiepoint {

// A memcpy for bytes that will not be read soon. An ordinary store first fetches its cache line,
// which is half as much memory traffic again. The C library avoids that only above a size that can
// exceed any one tensor's: 192 MiB on some EPYCs.
void CopyUncached(std::span<const std::byte> from, std::byte* to);

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_GEOMETRY_UNCACHED_COPY_H_
