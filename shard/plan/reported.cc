#include "shard/plan/reported.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "shard/describe.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {

absl::StatusOr<Reported> Reported::Of(const Witnesses& asked, Digests digests) {
  for (size_t rank = 0; rank < asked.size(); ++rank) {
    if (digests[rank].size() == asked[rank].size()) continue;
    return absl::InvalidArgumentError(absl::StrCat("rank ", rank, " reported ",
                                                   digests[rank].size(), " digests instead of ",
                                                   asked[rank].size()));
  }
  return Reported(asked, digests);
}

bool Reported::Has(const MergedTensor& tensor, const Holder& holder) const {
  return std::ranges::binary_search((*asked_)[holder.rank], tensor.FragmentOf(holder));
}

uint64_t Reported::operator()(const MergedTensor& tensor, const Holder& holder) const {
  const std::vector<int32_t>& fragments = (*asked_)[holder.rank];
  return digests_[holder.rank][std::ranges::lower_bound(fragments, tensor.FragmentOf(holder)) -
                               fragments.begin()];
}

absl::Status TieMismatch(const MergedTensor& tensor, const Holder& a, const std::string& a_ranks,
                         const Holder& b, const std::string& b_ranks) {
  return MismatchError(
      absl::StrCat(DescribeTensor(tensor.part, tensor.names[a.member].name), " on ", a_ranks,
                   " is tied to ", Quote(tensor.names[b.member].name), " on ", b_ranks,
                   ", but their contents differ; make them equal or drop the tie"));
}

}  // namespace tiepoint
