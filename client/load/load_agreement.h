#ifndef TIEPOINT_CLIENT_LOAD_LOAD_AGREEMENT_H_
#define TIEPOINT_CLIENT_LOAD_LOAD_AGREEMENT_H_

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/load/match.h"
#include "client/load/tensor_source.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/shard/value.h"

namespace tiepoint {

// What no rank can judge alone about a load: which stored names nobody wants, and whether the keys
// of a per-rank value are still those that were saved. Each rank sets flags, the coordinator ORs
// them, and all draw the same conclusion from the result. The arguments must outlive it.
class LoadAgreement {
 public:
  LoadAgreement(const TensorSource& source, const Value& destination_values);

  std::string OwnFlags(const Match& match, bool strict, bool wants_ring) const;

  // Refuses the load on every rank, or fills in `unexpected`, `unused_state` and `resized`.
  absl::Status Conclude(std::string_view flags, Loaded& loaded) const;

  // Whether any rank wants a ReadRing. Call it after Conclude.
  bool WantsRing(std::string_view flags) const;

  // The saved values with this rank's per-rank entries read in. `resized` is what Conclude found.
  absl::StatusOr<Value> ReadValues(const std::vector<Value::Path>& resized,
                                   const WaitOptions& wait) const;

 private:
  const TensorSource& source_;
  const std::map<Value::Path, StoredValues::PerRank>& saved_;
  const std::map<Value::Path, const Value*> given_;
  // The positions of flags. Table entries come first, each at its own number.
  size_t strict_flag_ = 0;
  size_t ring_flag_ = 0;
  std::map<std::string, size_t> part_flags_;
  std::map<Value::Path, size_t> per_rank_flags_;
  size_t count_ = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_LOAD_LOAD_AGREEMENT_H_
