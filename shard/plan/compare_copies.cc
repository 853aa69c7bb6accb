// MergePlan::CompareCopies: the check of replicas and tied copies by their digests.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/describe.h"
#include "shard/geometry/checksum.h"
#include "shard/parts.h"
#include "shard/plan/merge_plan.h"
#include "shard/plan/reported.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

absl::Status CompareReplicas(const MergedTensor& tensor, const Region& region,
                             const Reported& digest_of) {
  const Holder& first = region.holders.front();
  const uint64_t expected = digest_of(tensor, first);
  const auto other = std::ranges::find_if(
      region.holders, [&](const Holder& holder) { return digest_of(tensor, holder) != expected; });
  if (other == region.holders.end()) return absl::OkStatus();
  std::vector<int> same;
  std::vector<int> different;
  for (const Holder& holder : region.holders) {
    (digest_of(tensor, holder) == expected ? same : different).push_back(holder.rank);
  }
  if (other->member != first.member) {
    return TieMismatch(tensor, first, FormatRanks(same), *other, FormatRanks(different));
  }
  const char* advice = "declare how it is sharded, or mark it as may_differ";
  if (tensor.part == kStatePart) advice = "wrap it in PerRank if it differs on purpose";
  if (tensor.part == kFilesPart) advice = "attach it on one rank";
  return MismatchError(
      absl::StrCat("replicas of ", DescribeTensor(tensor.part, tensor.names[first.member].name),
                   " differ in ", FormatBox(region.box), " between ", FormatRanks(same), " and ",
                   FormatRanks(different), "; ", advice));
}

std::string RanksOf(const Cover& cover) {
  std::vector<int> ranks;
  for (const Region& region : cover.regions()) ranks.push_back(region.holders.front().rank);
  return FormatRanks(std::move(ranks));
}

absl::Status CompareTensor(const MergedTensor& tensor, uint64_t checksum,
                           const Reported& digest_of) {
  const uint64_t written = DigestOfChecksum(checksum, tensor.grid.bytes);
  uint64_t witnessed = 0;
  const bool all_digested = tensor.source.replicated().size() == tensor.source.regions().size();
  for (const int position : tensor.source.replicated()) {
    const Region& region = tensor.source.regions()[position];
    TP_RETURN_IF_ERROR(CompareReplicas(tensor, region, digest_of));
    witnessed ^= digest_of(tensor, region.holders.front());
  }
  if (all_digested && witnessed != written) {
    return MismatchError(absl::StrCat(DescribeTensor(tensor.part, tensor.names[0].name),
                                      " changed while it was being saved"));
  }
  for (const Cover& copy : tensor.other_copies) {
    uint64_t digest = 0;
    for (const Region& region : copy.regions()) {
      TP_RETURN_IF_ERROR(CompareReplicas(tensor, region, digest_of));
      digest ^= digest_of(tensor, region.holders.front());
    }
    if (digest != written) {
      return TieMismatch(tensor, tensor.source.regions()[0].holders[0], RanksOf(tensor.source),
                         copy.regions()[0].holders[0], RanksOf(copy));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status MergePlan::CompareCopies(Digests digests, std::span<const uint64_t> checksums) const {
  TP_ASSIGN_OR_RETURN(const Reported reported, Reported::Of(witnesses_, digests));
  for (size_t i = 0; i < tensors_.size() && !tensors_[i].original; ++i) {
    TP_RETURN_IF_ERROR(CompareTensor(tensors_[i], checksums[i], reported));
  }
  return absl::OkStatus();
}

}  // namespace tiepoint
