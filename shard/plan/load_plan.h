#ifndef TIEPOINT_SHARD_PLAN_LOAD_PLAN_H_
#define TIEPOINT_SHARD_PLAN_LOAD_PLAN_H_

#include <cstdint>
#include <span>
#include <vector>

#include "shard/geometry/fragment.h"
#include "shard/geometry/runs.h"

namespace tiepoint {

// A fragment to be filled, and where its tensor is stored.
struct Want {
  const Fragment* fragment = nullptr;
  int file = 0;
  int64_t tensor_offset = 0;  // in the file
};

// One read from a file: whole blocks, so that it can be checked, and the fragments that it feeds.
struct PlannedRead {
  int file = 0;
  // Its end is rounded up to a block, and so may lie past the end of the file.
  ByteRange range;
  std::vector<const Want*> wants;
};

// Plans reads of just those blocks that the fragments span, each block once, in file order. No
// read crosses a multiple of `read_size`, which is a multiple of `block_size`. The result points
// into `wants`.
std::vector<PlannedRead> PlanReads(std::span<const Want> wants, int64_t block_size,
                                   int64_t read_size);

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_PLAN_LOAD_PLAN_H_
