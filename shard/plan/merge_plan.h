#ifndef TIEPOINT_SHARD_PLAN_MERGE_PLAN_H_
#define TIEPOINT_SHARD_PLAN_MERGE_PLAN_H_

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shard/geometry/coverage.h"
#include "shard/geometry/geometry.h"
#include "shard/plan/part_assemblies.h"
#include "tiepoint/shard/dtype.h"

namespace tiepoint {

// One tensor of the checkpoint, put together from all ranks' declarations.
struct MergedTensor {
  struct Name {
    std::string name;
    bool stored = false;  // true for the kept name, and for an alias that gets its own copy
  };

  std::string part;
  std::vector<Name> names;  // the kept name first; Holder::member counts in these
  DType dtype = DType::kF32;
  Shape shape;
  Grid grid;
  // Where the bytes come from.
  Cover source;
  // Tied copies that are sharded in another way than the source. They are only compared.
  std::vector<Cover> other_copies;
  // Regions of the source with all their holders, where a difference is only a warning.
  std::vector<Region> watched;
};

// What a save will store, and which rank has each byte. It is immutable, and holds for as long as
// the ranks' layouts stay the same.
class MergePlan {
 public:
  // Takes a serialised v1::Layout for each rank, and trusts none. A layout error for a gap, an
  // overlap, or a clash of shapes or dtypes. Takes O(n log n) for n pieces.
  static absl::StatusOr<MergePlan> Of(std::span<const std::string_view> layouts);

  // Ordered by part, then by kept name.
  const std::vector<MergedTensor>& tensors() const { return tensors_; }

  // Every part that a rank declared, empty or not, and its file stem if one was chosen.
  const std::map<std::string, std::string, std::less<>>& parts() const { return parts_; }

  // For each of parts().
  const std::map<std::string, PartAssemblies>& assemblies() const { return assemblies_; }

  // The fragments of `rank` that have another copy to be compared with, ascending.
  const std::vector<int32_t>& CopiesToDigest(int rank) const { return copies_to_digest_[rank]; }

  // Compares replicas and tied copies with each other and with what was written. Takes each rank's
  // digests of its CopiesToDigest(), and the checksum that was written for each of tensors().
  // A mismatch error names the tensor, the region and the ranks.
  absl::Status CompareCopies(std::span<const std::vector<uint64_t>> digests,
                             std::span<const uint64_t> checksums) const;
  // After that: the tensors of which watched replicas differ.
  std::vector<const MergedTensor*> Differing(std::span<const std::vector<uint64_t>> digests) const;

 private:
  friend class MergePlanner;

  uint64_t DigestFrom(const Holder& holder, std::span<const std::vector<uint64_t>> digests) const;

  std::vector<MergedTensor> tensors_;
  std::map<std::string, std::string, std::less<>> parts_;
  std::map<std::string, PartAssemblies> assemblies_;
  std::vector<std::vector<int32_t>> copies_to_digest_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_PLAN_MERGE_PLAN_H_
