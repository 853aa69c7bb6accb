#ifndef TIEPOINT_SHARD_PLAN_MERGE_PLAN_H_
#define TIEPOINT_SHARD_PLAN_MERGE_PLAN_H_

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shard/geometry/coverage.h"
#include "shard/geometry/geometry.h"
#include "shard/plan/part_assemblies.h"
#include "tiepoint/shard/dtype.h"
#include "tiepoint/shard/piece.h"
#include "tiepoint/shard/state.h"
#include "tiepoint/v1/layout.pb.h"

namespace tiepoint {

// One tensor of the checkpoint, put together from all ranks' declarations.
struct MergedTensor {
  struct Name {
    std::string name;
    bool stored = false;  // true for the kept name, and for an alias that gets its own copy
  };

  struct Original {
    int tensor = 0;  // in MergePlan::tensors()
    Shape offset;    // of the box in its grid
  };

  // The number of the holder's fragment on its rank, or the complement for Fragment::Alone.
  int32_t FragmentOf(const Holder& holder) const { return fragments[holder.slot]; }

  std::string part;
  std::vector<Name> names;  // the kept name first; Holder::member counts in these
  DType dtype = DType::kF32;
  Shape shape;
  Grid grid;
  // Where the bytes come from.
  Cover source;
  // Tied copies that are sharded in another way than the source. They are only compared.
  std::vector<Cover> other_copies;
  // By Holder::slot. Ranks with one outline share their slots.
  absl::InlinedVector<int32_t, 2> fragments;
  Tensor::Drift drift = Tensor::Drift::kRefused;
  Tensor::NeedsFloat32 needs_float32 = Tensor::NeedsFloat32::kNo;
  // In kRankCopiesPart: what this is some ranks' copy of.
  std::optional<Original> original;
};

// A region that may drift, and whose holders do not all have the same bytes.
struct Split {
  int tensor = 0;
  int cover = 0;  // 0 for the source, and then the other copies
  int region = 0;
  // For each holder, the number of its bytes among the distinct ones, which count from 0.
  std::vector<int> variants;

  friend bool operator==(const Split&, const Split&) = default;
};

// For each rank: some of its fragments, ascending, and its digests of those.
using Witnesses = std::vector<std::vector<int32_t>>;
using Digests = std::span<const std::vector<uint64_t>>;
// By part and kept name.
using TensorNames = std::set<std::pair<std::string, std::string>>;

// What a save will store, and which rank has each byte. It is immutable, and holds for as long as
// the ranks' layouts stay the same.
class MergePlan {
 public:
  // Takes each rank's boxes and the outlines that they name, and trusts none. A layout error for a
  // gap, an overlap, or a clash of shapes or dtypes. It reads each outline once, and takes
  // O(n log n) for the n pieces of one tensor of each rule.
  static absl::StatusOr<MergePlan> Of(std::span<const v1::OwnBoxes> ranks,
                                      const std::map<uint64_t, std::string>& outlines);
  // The same from a serialised v1::Layout for each rank.
  static absl::StatusOr<MergePlan> Of(std::span<const std::string_view> layouts);

  // Ordered by part, then by kept name. Those that With adds come last.
  const std::vector<MergedTensor>& tensors() const { return tensors_; }

  // Every part that a rank declared, empty or not, and its file stem if one was chosen.
  const std::map<std::string, std::string, std::less<>>& parts() const { return parts_; }

  // For each of parts().
  const std::map<std::string, PartAssemblies>& assemblies() const { return assemblies_; }
  const std::map<std::string, ModelNotes, std::less<>>& notes() const { return notes_; }

  // All names in the state part, which plain values may refer to.
  absl::flat_hash_set<std::string_view> StateNames() const;

  // The fragments that have another copy to be compared with.
  const Witnesses& witnesses() const { return witnesses_; }

  // Compares replicas and tied copies with each other and with what was written. Takes the digests
  // of witnesses(), and the checksum that was written for each of tensors(). A mismatch error names
  // the tensor, the region and the ranks.
  absl::Status CompareCopies(Digests digests, std::span<const uint64_t> checksums) const;

  // A plan that Of has made takes all replicas for equal. The next three handle those that differ.

  // The witnesses that are worth digesting before a save: those of `suspects`, and of as many small
  // tensors that may drift as take little time.
  Witnesses Survey(const TensorNames& suspects) const;
  // The splits among the regions whose holders were `asked`. A mismatch error if tied names differ.
  absl::StatusOr<std::vector<Split>> FindSplits(const Witnesses& asked, Digests digests) const;
  // This plan, with each split region taken from the holders that agree with the lowest, and with a
  // tensor for each other variant. A mismatch error if those would take too much room.
  absl::StatusOr<MergePlan> With(std::span<const Split> splits) const;

 private:
  friend class MergePlanner;

  std::vector<MergedTensor> tensors_;
  std::map<std::string, std::string, std::less<>> parts_;
  std::map<std::string, PartAssemblies> assemblies_;
  std::map<std::string, ModelNotes, std::less<>> notes_;
  Witnesses witnesses_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_PLAN_MERGE_PLAN_H_
