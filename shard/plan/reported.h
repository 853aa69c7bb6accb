#ifndef TIEPOINT_SHARD_PLAN_REPORTED_H_
#define TIEPOINT_SHARD_PLAN_REPORTED_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shard/geometry/coverage.h"
#include "shard/plan/merge_plan.h"

namespace tiepoint {

// The digests that the ranks have reported, by holder. The arguments must outlive it.
class Reported {
 public:
  // kInvalidArgument unless each rank has given as many as it was asked for.
  static absl::StatusOr<Reported> Of(const Witnesses& asked, Digests digests);

  bool Has(const MergedTensor& tensor, const Holder& holder) const;
  // The digest of a holder that was asked for one.
  uint64_t operator()(const MergedTensor& tensor, const Holder& holder) const;

 private:
  Reported(const Witnesses& asked, Digests digests) : asked_(&asked), digests_(digests) {}

  const Witnesses* asked_;
  Digests digests_;
};

// For two holders of tied names, each with the ranks that it stands for.
absl::Status TieMismatch(const MergedTensor& tensor, const Holder& a, const std::string& a_ranks,
                         const Holder& b, const std::string& b_ranks);

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_PLAN_REPORTED_H_
