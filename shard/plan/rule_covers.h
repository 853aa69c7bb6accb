#ifndef TIEPOINT_SHARD_PLAN_RULE_COVERS_H_
#define TIEPOINT_SHARD_PLAN_RULE_COVERS_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "shard/geometry/coverage.h"
#include "shard/geometry/geometry.h"
#include "shard/plan/merge_plan.h"
#include "tiepoint/v1/layout.pb.h"

namespace tiepoint {

// What the ranks of one outline hold of one name.
struct Given {
  int group = 0;
  int rule = 0;
  int box_count = 0;
  int first_fragment = 0;
};

// Makes covers of the ranks' boxes, and one only for all tensors that follow the same rules.
class RuleCovers {
 public:
  // `ranks` must outlive this.
  explicit RuleCovers(std::span<const v1::OwnBoxes> ranks) : ranks_(ranks) {}

  // Takes the ranks of the next outline, which must outlive this too.
  absl::Status AddGroup(std::span<const int> ranks, std::span<const int32_t> rule_sizes);
  // Whether the group has such a rule, with that many boxes of the grid's axes.
  bool Fits(const Given& given, const Grid& grid) const;

  // Sets the covers and the fragments of a tensor that has its grid and its names. It takes what
  // was given under each name, all of which fits. With `lowest_only`, higher ranks' replicas are
  // dropped.
  absl::Status Apply(std::span<const std::span<const Given>> by_name, bool lowest_only,
                     MergedTensor& tensor);

 private:
  struct Group {
    std::span<const int> ranks;
    // Where each rule begins in a rank's boxes, and where the last ends.
    std::vector<int64_t> rule_begins;
  };

  absl::Status AddRegions(const Given& given, const MergedTensor& tensor, Holder first,
                          std::vector<Region>& regions) const;

  std::span<const v1::OwnBoxes> ranks_;
  std::vector<Group> groups_;
  // The covers made so far, by everything that they depend on. In each list the source comes first.
  absl::flat_hash_map<std::vector<int64_t>, std::vector<Cover>> made_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_PLAN_RULE_COVERS_H_
