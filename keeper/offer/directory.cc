#include "keeper/offer/directory.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "shard/geometry/checksum.h"
#include "shard/parts.h"
#include "shard/plan/merge_plan.h"
#include "shard/value/value_merge.h"
#include "store/format/contents.h"
#include "store/format/manifest.h"
#include "store/names.h"

namespace tiepoint {
namespace {

using Ranks = std::span<const v1::ScanResponse::Rank>;

// The buffers have checksums of their own, so the files' are never used, and should be few.
constexpr int64_t kUnusedBlock = 64 << 20;

std::vector<std::vector<uint64_t>> DigestsOf(const Witnesses& witnesses, Ranks ranks) {
  std::vector<std::vector<uint64_t>> digests(ranks.size());
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    for (const int fragment : witnesses[rank])
      digests[rank].push_back(ranks[rank].digests(fragment));
  }
  return digests;
}

// The checksum that the tensor will have. 0 for a rank's copy, whose checksum no load looks at.
uint64_t ChecksumOf(const MergedTensor& tensor, Ranks ranks) {
  if (tensor.original) return 0;
  uint64_t digest = 0;
  for (const Region& region : tensor.source.regions())
    digest ^= ranks[region.holders.front().rank].digests(tensor.FragmentOf(region.holders.front()));
  // DigestOfChecksum is its own inverse, so it also turns a digest into a checksum.
  return DigestOfChecksum(digest, tensor.grid.bytes);
}

void Locate(const MergedTensor& tensor, Ranks ranks, v1::Directory::Tensor& out) {
  out.set_unit(DTypeName(BitWidth(tensor.dtype) < 8 ? DType::kU8 : tensor.dtype));
  out.mutable_shape()->Assign(tensor.grid.shape.begin(), tensor.grid.shape.end());
  for (const Region& region : tensor.source.regions()) {
    v1::Directory::Region& located = *out.add_regions();
    located.mutable_box()->Add(region.box.offset.begin(), region.box.offset.end());
    located.mutable_box()->Add(region.box.size.begin(), region.box.size.end());
    for (const Holder& holder : region.holders) {
      located.add_ranks(holder.rank);
      const int fragment = tensor.FragmentOf(holder);
      located.add_offsets(ranks[holder.rank].offsets(std::max(fragment, ~fragment)));
    }
  }
}

v1::NanReport JoinNans(Ranks ranks) {
  v1::NanReport joined;
  for (const v1::ScanResponse::Rank& rank : ranks) joined.MergeFrom(rank.nan());
  for (auto* list : {joined.mutable_parameters(), joined.mutable_optimizer_tensors(),
                     joined.mutable_infinite()}) {
    std::set<std::string> seen;
    list->erase(std::remove_if(list->begin(), list->end(),
                               [&](const v1::NanReport::Parameter& one) {
                                 return !seen.insert(one.SerializeAsString()).second;
                               }),
                list->end());
  }
  return joined;
}

absl::StatusOr<MergePlan> PlanWithDrift(Ranks ranks) {
  std::vector<std::string_view> layouts;
  for (const v1::ScanResponse::Rank& rank : ranks) layouts.emplace_back(rank.layout());
  TP_ASSIGN_OR_RETURN(MergePlan merge, MergePlan::Of(layouts));
  TP_ASSIGN_OR_RETURN(const std::vector<Split> splits,
                      merge.FindSplits(merge.witnesses(), DigestsOf(merge.witnesses(), ranks)));
  if (splits.empty()) return merge;
  return merge.With(splits);
}

absl::StatusOr<v1::Value> ValuesOf(const MergePlan& merge, Ranks ranks) {
  std::vector<std::string_view> values;
  for (const v1::ScanResponse::Rank& rank : ranks) values.emplace_back(rank.values());
  const auto names = merge.StateNames();
  return MergeValues(values, [&](std::string_view name) { return names.contains(name); });
}

}  // namespace

absl::StatusOr<v1::Manifest> DescribeSnapshot(Ranks ranks, const v1::Save& save,
                                              v1::Directory& directory) {
  TP_ASSIGN_OR_RETURN(const MergePlan merge, PlanWithDrift(ranks));
  TP_ASSIGN_OR_RETURN(const FilePlan files, FilePlan::Of(merge, save.max_file_size()));
  std::vector<uint64_t> checksums;
  for (const MergedTensor& tensor : merge.tensors()) checksums.push_back(ChecksumOf(tensor, ranks));
  TP_RETURN_IF_ERROR(merge.CompareCopies(DigestsOf(merge.witnesses(), ranks), checksums));

  std::vector<WrittenFile> written(files.files.size());
  std::vector<int> attached;
  for (int file = 0; file < std::ssize(written); ++file) {
    written[file].blocks.resize((files.files[file].size + kUnusedBlock - 1) / kUnusedBlock);
    for (const Placement& placement : files.files[file].placements) {
      const MergedTensor& tensor = merge.tensors()[placement.tensor];
      written[file].placements.push_back(checksums[placement.tensor]);
      if (tensor.part == kFilesPart) attached.push_back(file);
      if (tensor.grid.bytes == 0) continue;
      v1::Directory::Tensor& located = *directory.add_tensors();
      located.set_file(file);
      located.set_offset(placement.offset);
      Locate(tensor, ranks, located);
    }
  }
  TP_ASSIGN_OR_RETURN(v1::Value values, ValuesOf(merge, ranks));
  TP_ASSIGN_OR_RETURN(Contents contents,
                      Contents::Of(merge, files, written, kUnusedBlock, std::move(values)));
  v1::Manifest& manifest = contents.manifest;
  for (const int file : attached)
    manifest.mutable_files(file)->set_checksum(FormatChecksum(written[file].placements.front()));
  manifest.set_id(save.snapshot_id());
  manifest.set_world_size(static_cast<int>(ranks.size()));
  *manifest.mutable_nan() = JoinNans(ranks);

  // A manifest without a sequence number would be taken for damaged.
  v1::Manifest as_file = manifest;
  as_file.set_sequence(1);
  TP_ASSIGN_OR_RETURN(contents.side_files[std::string(kManifestFile)], EncodeManifest(as_file));
  for (auto& [path, bytes] : contents.side_files)
    (*directory.mutable_files())[path] = std::move(bytes);
  return manifest;
}

}  // namespace tiepoint
