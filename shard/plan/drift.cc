// The part of MergePlan that finds replicas which have drifted, and plans to keep each.

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/describe.h"
#include "shard/limits.h"
#include "shard/parts.h"
#include "shard/plan/merge_plan.h"
#include "shard/plan/reported.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

using Holders = absl::InlinedVector<Holder, 1>;

// Replicas that drift may double a checkpoint of this size or more,
constexpr int64_t kLargeCheckpoint = 64 << 20;
// and may add this much to a smaller one.
constexpr int64_t kRoomBesideSmall = 1 << 30;

// Calls visit(cover, position, region) for each region whose holders may drift apart.
template <typename Visit>
void ForEachReplicated(const MergedTensor& tensor, Visit visit) {
  if (tensor.drift == Tensor::Drift::kRefused) return;
  for (int cover = 0; cover <= std::ssize(tensor.other_copies); ++cover) {
    const Cover& one = cover == 0 ? tensor.source : tensor.other_copies[cover - 1];
    for (const int position : one.replicated()) visit(cover, position, one.regions()[position]);
  }
}

int64_t BytesIn(std::span<const MergedTensor> tensors) {
  int64_t bytes = 0;
  for (const MergedTensor& tensor : tensors) bytes += tensor.grid.bytes;
  return bytes;
}

// Only replicas may drift. Tied names must agree on their lowest ranks, and within each rank.
absl::Status CheckTies(const MergedTensor& tensor, const Holders& holders,
                       const std::vector<int>& variants) {
  std::vector<bool> is_seen(tensor.names.size());
  for (int i = 0; i < std::ssize(holders); ++i) {
    int other = i > 0 && holders[i - 1].rank == holders[i].rank ? i - 1 : i;
    if (other == i && !is_seen[holders[i].member]) other = 0;
    is_seen[holders[i].member] = true;
    if (variants[i] == variants[other]) continue;
    return TieMismatch(tensor, holders[other], FormatRanks({holders[other].rank}), holders[i],
                       FormatRanks({holders[i].rank}));
  }
  return absl::OkStatus();
}

// The box that `holders` have, as a tensor of its own.
absl::StatusOr<MergedTensor> CopyOf(const MergedTensor& tensor, const Split& split, const Box& box,
                                    Holders holders) {
  const std::string name = absl::StrCat(
      tensor.part.empty() ? "#model" : tensor.part, "/", tensor.names[0].name, "/", FormatBox(box),
      split.cover == 0 ? "" : absl::StrCat("#", split.cover), "/rank ", holders.front().rank);
  // Below eight bits a box counts bytes.
  const DType dtype = BitWidth(tensor.dtype) < 8 ? DType::kU8 : tensor.dtype;
  MergedTensor copy{std::string(kRankCopiesPart), {{name, true}}, dtype, box.size};
  copy.original = {split.tensor, box.offset};
  for (Holder& holder : holders) {
    copy.fragments.push_back(~tensor.FragmentOf(holder));
    holder = {holder.rank, static_cast<int>(copy.fragments.size()) - 1};
  }
  TP_ASSIGN_OR_RETURN(copy.grid, Grid::Of(dtype, box.size));
  TP_ASSIGN_OR_RETURN(
      copy.source,
      Cover::Of(copy.grid, {{{Shape(box.size.size()), box.size}, std::move(holders)}}));
  return copy;
}

}  // namespace

Witnesses MergePlan::Survey(const TensorNames& suspects) const {
  std::vector<const MergedTensor*> by_size;
  for (const MergedTensor& tensor : tensors_) {
    bool is_replicated = false;
    ForEachReplicated(tensor, [&](int, int, const Region&) { is_replicated = true; });
    if (is_replicated) by_size.push_back(&tensor);
  }
  std::ranges::stable_sort(by_size, {}, [](const MergedTensor* one) { return one->grid.bytes; });
  // Statistics, norms and biases fit, and they are what drifts most often.
  int64_t room = std::clamp<int64_t>(BytesIn(tensors_) / 16, 1 << 20, 256 << 20);
  Witnesses asked(witnesses_.size());
  for (const MergedTensor* tensor : by_size) {
    room -= tensor->grid.bytes;
    if (room < 0 && !suspects.contains({tensor->part, tensor->names[0].name})) continue;
    ForEachReplicated(*tensor, [&](int, int, const Region& region) {
      for (const Holder& holder : region.holders)
        asked[holder.rank].push_back(tensor->FragmentOf(holder));
    });
  }
  for (std::vector<int32_t>& fragments : asked) std::ranges::sort(fragments);
  return asked;
}

absl::StatusOr<std::vector<Split>> MergePlan::FindSplits(const Witnesses& asked,
                                                         Digests digests) const {
  TP_ASSIGN_OR_RETURN(const Reported reported, Reported::Of(asked, digests));
  std::vector<Split> splits;
  absl::Status ties;
  for (int t = 0; t < std::ssize(tensors_); ++t) {
    ForEachReplicated(tensors_[t], [&](int cover, int position, const Region& region) {
      const Holders& holders = region.holders;
      if (!reported.Has(tensors_[t], holders.front())) return;
      const auto digest_of = [&](const Holder& holder) { return reported(tensors_[t], holder); };
      const uint64_t lowest = digest_of(holders.front());
      if (std::ranges::all_of(holders, [&](const Holder& h) { return digest_of(h) == lowest; }))
        return;
      Split& split = splits.emplace_back(t, cover, position);
      absl::flat_hash_map<uint64_t, int> numbers;
      for (const Holder& holder : holders)
        split.variants.push_back(
            numbers.try_emplace(digest_of(holder), numbers.size()).first->second);
      ties.Update(CheckTies(tensors_[t], holders, split.variants));
    });
  }
  TP_RETURN_IF_ERROR(ties);
  return splits;
}

absl::StatusOr<MergePlan> MergePlan::With(std::span<const Split> splits) const {
  const int64_t bytes = BytesIn(tensors_);
  int64_t room = bytes < kLargeCheckpoint ? kRoomBesideSmall : bytes;
  MergePlan plan = *this;
  for (const Split& split : splits) {
    const MergedTensor& tensor = tensors_[split.tensor];
    const auto cover_in = [&](auto& one) -> auto& {
      return split.cover == 0 ? one.source : one.other_copies[split.cover - 1];
    };
    const Region& region = cover_in(tensor).regions()[split.region];
    std::vector<Holders> variants(std::ranges::max(split.variants) + 1);
    for (int i = 0; i < std::ssize(region.holders); ++i)
      variants[split.variants[i]].push_back(region.holders[i]);
    cover_in(plan.tensors_[split.tensor]).SetHolders(split.region, variants.front());
    for (Holders& holders : std::span(variants).subspan(1)) {
      TP_ASSIGN_OR_RETURN(plan.tensors_.emplace_back(),
                          CopyOf(tensor, split, region.box, std::move(holders)));
      if (tensor.drift == Tensor::Drift::kAllowed) room -= plan.tensors_.back().grid.bytes;
      if (room >= 0 && std::ssize(plan.tensors_) <= kMaxTensors) continue;
      return MismatchError(absl::StrCat(
          "replicas differ between ranks, such as those of ",
          DescribeTensor(tensor.part, tensor.names[0].name), ", and keeping each rank's would ",
          room < 0 ? absl::StrCat("more than double the checkpoint of ", FormatBytes(bytes))
                   : absl::StrCat("pass the limit of ", kMaxTensors, " tensors"),
          "; keep them in step, or mark them as may_differ to save only the lowest rank's"));
    }
  }
  return plan;
}

}  // namespace tiepoint
