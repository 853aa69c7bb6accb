#ifndef TIEPOINT_SHARD_PLAN_OUTLINE_H_
#define TIEPOINT_SHARD_PLAN_OUTLINE_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "tiepoint/v1/layout.pb.h"

namespace tiepoint {

// A rank's layout, in two parts. Its tensors that have one shape and the same boxes follow one
// *rule*. The outline has all but the boxes, so most ranks of a job have the same, and it need
// travel and be read only once. What is left to each rank is the boxes of a few rules.
struct OutlinedLayout {
  // Takes a serialised v1::Layout. One that is malformed is left for the planner to refuse.
  static OutlinedLayout Of(std::string_view layout);

  std::string outline;  // a serialised v1::Layout
  v1::OwnBoxes own;
};

uint64_t IdOfOutline(std::string_view outline);

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_PLAN_OUTLINE_H_
