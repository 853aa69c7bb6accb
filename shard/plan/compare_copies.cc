// MergePlan::CompareCopies: the check of replicas and tied copies by their digests.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/describe.h"
#include "shard/geometry/checksum.h"
#include "shard/parts.h"
#include "shard/plan/merge_plan.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

using DigestOf = absl::FunctionRef<uint64_t(const Holder&)>;

absl::Status TieMismatch(const MergedTensor& tensor, const Holder& a, const std::string& a_ranks,
                         const Holder& b, const std::string& b_ranks) {
  return MismatchError(
      absl::StrCat(DescribeTensor(tensor.part, tensor.names[a.member].name), " on ", a_ranks,
                   " is tied to ", Quote(tensor.names[b.member].name), " on ", b_ranks,
                   ", but their contents differ; make them equal or drop the tie"));
}

absl::Status CompareReplicas(const MergedTensor& tensor, const Region& region, DigestOf digest_of) {
  const Holder& first = region.holders.front();
  const auto other = std::ranges::find_if(
      region.holders, [&](const Holder& holder) { return digest_of(holder) != digest_of(first); });
  if (other == region.holders.end()) return absl::OkStatus();
  std::vector<int> same;
  std::vector<int> different;
  for (const Holder& holder : region.holders) {
    (digest_of(holder) == digest_of(first) ? same : different).push_back(holder.rank);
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

absl::Status CompareTensor(const MergedTensor& tensor, uint64_t checksum, DigestOf digest_of) {
  const uint64_t written = DigestOfChecksum(checksum, tensor.grid.bytes);
  uint64_t witnessed = 0;
  bool all_digested = true;
  for (const Region& region : tensor.source.regions()) {
    if (region.holders.size() == 1) {
      all_digested = false;
      continue;
    }
    TP_RETURN_IF_ERROR(CompareReplicas(tensor, region, digest_of));
    witnessed ^= digest_of(region.holders.front());
  }
  if (all_digested && witnessed != written) {
    return MismatchError(absl::StrCat(DescribeTensor(tensor.part, tensor.names[0].name),
                                      " changed while it was being saved"));
  }
  for (const Cover& copy : tensor.other_copies) {
    uint64_t digest = 0;
    for (const Region& region : copy.regions()) {
      TP_RETURN_IF_ERROR(CompareReplicas(tensor, region, digest_of));
      digest ^= digest_of(region.holders.front());
    }
    if (digest != written) {
      return TieMismatch(tensor, tensor.source.regions()[0].holders[0], RanksOf(tensor.source),
                         copy.regions()[0].holders[0], RanksOf(copy));
    }
  }
  return absl::OkStatus();
}

}  // namespace

uint64_t MergePlan::DigestFrom(const Holder& holder,
                               std::span<const std::vector<uint64_t>> digests) const {
  const std::vector<int32_t>& fragments = copies_to_digest_[holder.rank];
  return digests[holder.rank]
                [std::ranges::lower_bound(fragments, holder.fragment) - fragments.begin()];
}

std::vector<const MergedTensor*> MergePlan::Differing(
    std::span<const std::vector<uint64_t>> digests) const {
  const auto digest_of = [&](const Holder& holder) { return DigestFrom(holder, digests); };
  std::vector<const MergedTensor*> differing;
  for (const MergedTensor& tensor : tensors_) {
    const auto differs = [&](const Region& region) {
      return !CompareReplicas(tensor, region, digest_of).ok();
    };
    if (std::ranges::any_of(tensor.watched, differs)) differing.push_back(&tensor);
  }
  return differing;
}

absl::Status MergePlan::CompareCopies(std::span<const std::vector<uint64_t>> digests,
                                      std::span<const uint64_t> checksums) const {
  for (size_t rank = 0; rank < copies_to_digest_.size(); ++rank) {
    if (digests[rank].size() != copies_to_digest_[rank].size()) {
      return absl::InvalidArgumentError(absl::StrCat("rank ", rank, " reported ",
                                                     digests[rank].size(), " digests instead of ",
                                                     copies_to_digest_[rank].size()));
    }
  }
  const auto digest_of = [&](const Holder& holder) { return DigestFrom(holder, digests); };
  for (size_t i = 0; i < tensors_.size(); ++i) {
    TP_RETURN_IF_ERROR(CompareTensor(tensors_[i], checksums[i], digest_of));
  }
  return absl::OkStatus();
}

}  // namespace tiepoint
