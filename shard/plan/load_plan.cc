#include "shard/plan/load_plan.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace tiepoint {

std::vector<PlannedRead> PlanReads(std::span<const Want> wants, int64_t block_size,
                                   int64_t read_size) {
  // What one fragment needs from one aligned stretch of `read_size` bytes.
  struct Need {
    const Want* want;
    ByteRange blocks;
  };
  std::vector<Need> needs;
  for (const Want& want : wants) {
    const Runs& runs = want.fragment->in_tensor;
    for (int64_t packed = 0; packed < runs.bytes();) {
      const int64_t first = want.tensor_offset + runs.AddressOf(packed);
      const int64_t limit = ((first / read_size) + 1) * read_size;
      packed = runs.Packed({0, limit - want.tensor_offset}).end;
      const int64_t last = want.tensor_offset + runs.AddressOf(packed - 1);
      needs.push_back(
          {&want, {first / block_size * block_size, ((last / block_size) + 1) * block_size}});
    }
  }
  std::ranges::sort(needs, {},
                    [](const Need& n) { return std::pair(n.want->file, n.blocks.begin); });

  std::vector<PlannedRead> reads;
  for (const Need& need : needs) {
    if (reads.empty() || reads.back().file != need.want->file ||
        reads.back().range.end < need.blocks.begin ||
        reads.back().range.begin / read_size != need.blocks.begin / read_size) {
      reads.push_back({need.want->file, need.blocks});
    }
    reads.back().range.end = std::max(reads.back().range.end, need.blocks.end);
    reads.back().wants.push_back(need.want);
  }
  return reads;
}

}  // namespace tiepoint
