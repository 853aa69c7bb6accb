#ifndef TIEPOINT_SERVER_COORDINATOR_SHARE_DESCRIBER_H_
#define TIEPOINT_SERVER_COORDINATOR_SHARE_DESCRIBER_H_

#include <span>
#include <vector>

#include "server/coordinator/window_placement.h"
#include "shard/geometry/runs.h"
#include "shard/plan/merge_plan.h"
#include "store/format/file_plan.h"
#include "tiepoint/v1/roster.pb.h"

namespace tiepoint {

struct FileStretch {
  int file = 0;
  ByteRange range;
};

// Tells each writer just what it needs to derive its windows. Its time goes with the stretches and
// with the boxes of each rule, and not with the pieces of all tensors.
class ShareDescriber {
 public:
  // All must outlive it.
  ShareDescriber(const MergePlan& merge, const FilePlan& files, const Hosts& hosts);

  // `stretches` are in the files' order.
  v1::SharePlan Describe(int writer, std::span<const FileStretch> stretches) const;

 private:
  // What one share needs of the tensors of one cover.
  struct Need {
    const MergedTensor* example = nullptr;
    std::vector<ByteRange> ranges;
    std::vector<int> slots;  // the cover's slot for each slot of the rule
  };

  void DescribeRule(int writer, int position, Need& need, v1::SharePlan::Rule& rule) const;

  const MergePlan& merge_;
  const FilePlan& files_;
  const Hosts& hosts_;
  std::vector<int> cover_of_tensor_;
  int covers_ = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_SHARE_DESCRIBER_H_
