#include "store/format/contents.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "google/protobuf/util/time_util.h"
#include "shard/describe.h"
#include "shard/geometry/checksum.h"
#include "shard/parts.h"
#include "shard/plan/notes.h"
#include "store/format/block_checksums.h"
#include "store/format/manifest.h"
#include "store/format/model_state.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

absl::StatusOr<std::string> Serialize(std::string_view what,
                                      const google::protobuf::Message& message) {
  constexpr size_t kLimit = std::numeric_limits<int32_t>::max();
  if (message.ByteSizeLong() >= kLimit) {
    return absl::ResourceExhaustedError(
        absl::StrCat(what, " would pass the limit of ", kLimit, " bytes"));
  }
  return message.SerializeAsString();
}

// Moves the ranks' own values out of the tree, so that a rank need read only its own.
absl::Status SetPerRankApart(v1::Value& value, std::string& per_rank) {
  if (value.kind() != v1::Value::KIND_PER_RANK) {
    for (v1::Value& item : *value.mutable_items())
      TP_RETURN_IF_ERROR(SetPerRankApart(item, per_rank));
    return absl::OkStatus();
  }
  for (const v1::Value& item : value.items()) {
    TP_ASSIGN_OR_RETURN(const std::string bytes, Serialize("a per-rank value", item));
    v1::Extent& extent = *value.add_extents();
    extent.set_offset(std::ssize(per_rank));
    extent.set_size(std::ssize(bytes));
    extent.set_checksum(Checksum(bytes));
    per_rank += bytes;
  }
  value.clear_items();
  return absl::OkStatus();
}

// Adds an entry that has its part and its name.
v1::StoredTensor& AddEntry(const MergePlan& merge, const Placement& placement,
                           v1::TensorTable& table) {
  const MergedTensor* tensor = &merge.tensors()[placement.tensor];
  v1::StoredTensor* stored = nullptr;
  if (const std::optional<MergedTensor::Original>& original = tensor->original) {
    v1::RankCopy& copy = *table.add_rank_copies();
    copy.mutable_offset()->Assign(original->offset.begin(), original->offset.end());
    for (const Holder& holder : tensor->source.regions().front().holders)
      copy.add_ranks(holder.rank);
    stored = copy.mutable_stored();
    tensor = &merge.tensors()[original->tensor];
  } else {
    stored = table.add_tensors();
    stored->set_needs_float32(static_cast<v1::NeedsFloat32>(tensor->needs_float32));
  }
  stored->set_part(tensor->part);
  stored->set_name(tensor->names[placement.name].name);
  return *stored;
}

v1::TensorTable TableOf(const MergePlan& merge, const FilePlan& files,
                        const std::vector<WrittenFile>& written) {
  v1::TensorTable table;
  for (int f = 0; f < std::ssize(files.files); ++f) {
    const std::vector<Placement>& placements = files.files[f].placements;
    for (size_t p = 0; p < placements.size(); ++p) {
      const MergedTensor& tensor = merge.tensors()[placements[p].tensor];
      if (tensor.part == kFilesPart) continue;
      v1::StoredTensor& stored = AddEntry(merge, placements[p], table);
      stored.set_dtype(DTypeName(tensor.dtype));
      stored.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
      stored.set_file(f);
      stored.set_offset(placements[p].offset);
      stored.set_checksum(written[f].placements[p]);
    }
  }
  for (const auto& [part, assemblies] : merge.assemblies()) {
    for (const auto& [name, entry] : assemblies.by_name())
      *table.add_assemblies() = entry.assembly->ToProto(part, name);
  }
  for (const auto& [part, notes] : merge.notes()) {
    if (notes.metadata.empty() && notes.modules.empty() && !notes.declares_float32) continue;
    v1::PartNotes& stored = *table.add_notes();
    stored.set_part(part);
    *stored.mutable_notes() = ToProto(notes);
  }
  return table;
}

v1::TieGroup TieOf(const MergedTensor& tensor, const MergePlan& merge) {
  const PartAssemblies& assemblies = merge.assemblies().at(tensor.part);
  v1::TieGroup tie;
  tie.set_part(tensor.part);
  std::vector<std::string> in_memory;
  for (const MergedTensor::Name& name : tensor.names) {
    tie.add_names(name.name);
    in_memory.emplace_back(assemblies.NameInMemory(name.name));
  }
  if (!std::ranges::equal(in_memory, tie.names())) {
    std::sort(in_memory.begin() + 1, in_memory.end());
    tie.mutable_names_in_memory()->Assign(in_memory.begin(), in_memory.end());
  }
  return tie;
}

}  // namespace

void ListFile(std::string_view path, int64_t size, uint64_t checksum, bool has_blocks,
              v1::Manifest& manifest) {
  v1::StoredFile& file = *manifest.add_files();
  file.set_path(path);
  file.set_size(size);
  file.set_checksum(FormatChecksum(checksum));
  file.set_has_blocks(has_blocks);
}

void Contents::AddToTable(std::string_view more) {
  // Protobuf parses two messages that are written end to end as one.
  const std::string& table = side_files[std::string(kTableFile)].append(more);
  for (v1::StoredFile& file : *manifest.mutable_files()) {
    if (file.path() != kTableFile) continue;
    file.set_size(std::ssize(table));
    file.set_checksum(FormatChecksum(Checksum(table)));
  }
}

absl::StatusOr<Contents> Contents::Of(const MergePlan& merge, const FilePlan& files,
                                      const std::vector<WrittenFile>& written, int64_t block_size,
                                      v1::Value values) {
  Contents contents{.side_files = files.indexes};
  v1::Manifest& manifest = contents.manifest;
  manifest.set_format_version(kFormatVersion);
  manifest.set_checksum_algorithm(kChecksumAlgorithm);
  manifest.set_block_size(static_cast<int32_t>(block_size));
  for (const auto& [part, stem] : merge.parts()) {
    if (part != kModelPart && IsModelPart(part)) manifest.add_parts(part);
  }
  manifest.set_state_size(SizeOfTrainingValues(values));
  for (const MergedTensor& tensor : merge.tensors()) {
    if (tensor.names.size() > 1) *manifest.add_ties() = TieOf(tensor, merge);
    const auto is_state = [&](const auto& one) { return !BelongsToModel(tensor.part, one.name); };
    if (std::ranges::any_of(tensor.names, is_state))
      manifest.set_state_size(manifest.state_size() + tensor.grid.bytes);
  }

  std::string& blocks = contents.side_files[std::string(kBlocksFile)];
  blocks.reserve(sizeof(uint64_t) * ((files.bytes / block_size) + files.files.size()));
  for (size_t f = 0; f < files.files.size(); ++f) {
    contents.receipts.push_back(written[f].receipts);
    int64_t left = files.files[f].size;
    uint64_t checksum = 0;
    for (const uint64_t& block : written[f].blocks) {
      checksum = JoinChecksums(checksum, block, std::min(left, block_size));
      left -= block_size;
    }
    blocks.append(reinterpret_cast<const char*>(written[f].blocks.data()),
                  sizeof(uint64_t) * written[f].blocks.size());
    ListFile(files.files[f].path, files.files[f].size, checksum, true, manifest);
  }

  std::string per_rank;
  TP_RETURN_IF_ERROR(SetPerRankApart(values, per_rank));
  if (values.kind() != v1::Value::KIND_UNSPECIFIED) {
    TP_ASSIGN_OR_RETURN(contents.side_files[std::string(kValuesFile)],
                        Serialize("the plain values", values));
  }
  if (!per_rank.empty()) contents.side_files[std::string(kPerRankFile)] = std::move(per_rank);
  v1::TensorTable table = TableOf(merge, files, written);
  for (const uint64_t page : BlockChecksums::PageChecksumsOf(blocks)) table.add_block_pages(page);
  TP_ASSIGN_OR_RETURN(contents.side_files[std::string(kTableFile)],
                      Serialize("the tensor table", table));
  for (const auto& [path, bytes] : contents.side_files) {
    ListFile(path, std::ssize(bytes), Checksum(bytes), false, manifest);
  }
  return contents;
}

absl::StatusOr<Contents> Contents::OfCopy(v1::Manifest manifest, const FilePlan& files,
                                          const std::vector<WrittenFile>& written) {
  Contents contents;
  std::map<std::string_view, std::pair<int64_t, uint64_t>> copied;
  for (size_t f = 0; f < files.files.size(); ++f) {
    contents.receipts.push_back(written[f].receipts);
    copied[files.files[f].path] = {files.files[f].size, written[f].placements.at(0)};
  }
  for (const v1::StoredFile& file : manifest.files()) {
    const auto found = copied.extract(file.path());
    if (found.empty() || found.mapped() != std::pair(file.size(), ChecksumOf(file)))
      return absl::DataLossError(absl::StrCat(Quote(file.path()), " fails its checksum"));
  }
  if (manifest.sequence() < 1 || !manifest.has_copy())
    return absl::InvalidArgumentError("the manifest is not that of this copy");
  manifest.add_earlier_ids(manifest.id());
  *manifest.mutable_copy()->mutable_time() = google::protobuf::util::TimeUtil::GetCurrentTime();
  contents.manifest = std::move(manifest);
  return contents;
}

absl::StatusOr<std::vector<uint64_t>> TensorChecksums(const MergePlan& merge, const FilePlan& files,
                                                      const std::vector<WrittenFile>& written) {
  std::vector<uint64_t> checksums(merge.tensors().size());
  std::vector<bool> seen(checksums.size());
  for (size_t f = 0; f < files.files.size(); ++f) {
    for (size_t p = 0; p < written[f].placements.size(); ++p) {
      const int t = files.files[f].placements[p].tensor;
      if (seen[t] && checksums[t] != written[f].placements[p]) {
        const MergedTensor& tensor = merge.tensors()[t];
        return MismatchError(absl::StrCat(DescribeTensor(tensor.part, tensor.names[0].name),
                                          " changed while it was being saved"));
      }
      seen[t] = true;
      checksums[t] = written[f].placements[p];
    }
  }
  return checksums;
}

}  // namespace tiepoint
