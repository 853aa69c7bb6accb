#ifndef TIEPOINT_AVERAGE_TERMS_H_
#define TIEPOINT_AVERAGE_TERMS_H_

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "store/format/name_table.h"
#include "tiepoint/client/checkpoint.h"

namespace tiepoint {

// What each tensor of an average is made of.
struct Terms {
  struct Tensor {
    // In the newest source's table of stored names.
    const TableEntry* newest = nullptr;
    // Its entry in each source. Empty if it is taken from the newest as it is.
    std::vector<const TableEntry*> summed;
  };

  // `sources` have the newest last, and must outlive the result. It refuses sources that do not
  // match, and quantized tensors that differ.
  static absl::StatusOr<Terms> Of(std::span<const Checkpoint> sources);

  std::vector<Tensor> tensors;
  // The quoted names of those that differ and have no mean, such as counters.
  std::vector<std::string> taken_from_newest;
};

}  // namespace tiepoint

#endif  // TIEPOINT_AVERAGE_TERMS_H_
