#ifndef TIEPOINT_SHARD_PARTS_H_
#define TIEPOINT_SHARD_PARTS_H_

#include <string_view>

#include "tiepoint/shard/state.h"

namespace tiepoint {

// Attached files travel as U8 vectors in this part, named by their paths. So they are windowed,
// checksummed and compared across ranks just as tensors are.
inline constexpr std::string_view kFilesPart = ".files";

// A plan has the copies that differ from the lowest rank's in this part. No rank declares it.
inline constexpr std::string_view kRankCopiesPart = ".copies";

// The main model's stored tensors whose names begin so lie in state/, where other programs do not
// look. They hold what its published names leave out, and loads reach them through assemblies.
inline constexpr std::string_view kUnpublishedPrefix = "tiepoint.unpublished/";

inline bool IsUnpublished(std::string_view part, std::string_view stored_name) {
  return part == kModelPart && stored_name.starts_with(kUnpublishedPrefix);
}

inline bool IsModelPart(std::string_view part) {
  return part != kStatePart && part != kFilesPart && part != kRankCopiesPart;
}

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_PARTS_H_
