#include "store/format/file_plan.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/describe.h"
#include "shard/parts.h"
#include "store/format/safetensors.h"
#include "store/names.h"
#include "store/storage.h"

namespace tiepoint {
namespace {

constexpr int64_t kMaxFiles = 8192;
// Each of a model's files repeats its metadata, and the plan holds them all.
constexpr int64_t kMaxRepeatedMetadata = 256 << 20;
constexpr int64_t kMaxCheckpointBytes = int64_t{1} << 56;

class FilePlanner {
 public:
  FilePlanner(const MergePlan& merge, int64_t max_file_size)
      : merge_(merge), max_file_size_(max_file_size) {}

  absl::StatusOr<FilePlan> Plan() && {
    std::map<std::string_view, std::vector<Placement>> by_part = {{kModelPart, {}}};
    for (const auto& [part, stem] : merge_.parts()) by_part[part];
    std::vector<Placement> unpublished;
    int64_t total = 0;
    for (int t = 0; t < std::ssize(merge_.tensors()); ++t) {
      const MergedTensor& tensor = merge_.tensors()[t];
      for (int n = 0; n < std::ssize(tensor.names); ++n) {
        if (!tensor.names[n].stored) continue;
        (IsUnpublished(tensor.part, tensor.names[n].name) ? unpublished : by_part[tensor.part])
            .push_back({t, n});
        total += tensor.grid.bytes;
        if (total > kMaxCheckpointBytes) {
          return absl::ResourceExhaustedError(absl::StrCat(
              "the tensors take more than the limit of ", FormatBytes(kMaxCheckpointBytes)));
        }
      }
    }
    for (auto& [part, placements] : by_part) {
      if (part != kFilesPart) TP_RETURN_IF_ERROR(AddPart(part, std::move(placements)));
    }
    if (!unpublished.empty())
      TP_RETURN_IF_ERROR(AddFiles(kStatePart, kUnpublishedStem, std::move(unpublished), {}));
    for (const Placement& placement : by_part[kFilesPart]) TP_RETURN_IF_ERROR(Attach(placement));
    TP_RETURN_IF_ERROR(FindFolders());
    return std::move(plan_);
  }

  absl::StatusOr<FilePlan> PlanCopy() && {
    int64_t total = 0;
    for (int t = 0; t < std::ssize(merge_.tensors()); ++t) {
      const MergedTensor& file = merge_.tensors()[t];
      total += file.grid.bytes;
      if (file.part != kFilesPart || file.names[0].name == kManifestFile ||
          total > kMaxCheckpointBytes) {
        return absl::InvalidArgumentError("the layout is not that of a copy");
      }
      plan_.files.push_back({file.names[0].name, "", {{t}}, file.grid.bytes});
    }
    TP_RETURN_IF_ERROR(FindFolders());
    return std::move(plan_);
  }

 private:
  const MergedTensor& TensorOf(const Placement& at) const { return merge_.tensors()[at.tensor]; }
  const std::string& NameOf(const Placement& at) const { return TensorOf(at).names[at.name].name; }

  std::string_view StemOf(std::string_view part) const {
    if (part == kStatePart) return "tensors";
    if (part == kRankCopiesPart) return kRankCopiesStem;
    const auto found = merge_.parts().find(part);
    if (found == merge_.parts().end() || found->second.empty()) return "model";
    return found->second;
  }

  // In the order of names, so that a layer's tensors tend to share a file. Each header has `room`
  // bytes for them.
  absl::StatusOr<std::vector<std::vector<Placement>>> SplitIntoFiles(
      std::vector<Placement> placements, int64_t room) const {
    std::ranges::sort(placements, {}, [&](const Placement& at) -> auto& { return NameOf(at); });
    std::vector<std::vector<Placement>> files(1);
    int64_t data = 0;
    int64_t header = 0;
    for (const Placement& placement : placements) {
      if (NameOf(placement) == kSafetensorsMetadataKey) {
        return absl::InvalidArgumentError(
            absl::StrCat("safetensors reserves the tensor name ", Quote(kSafetensorsMetadataKey)));
      }
      const MergedTensor& tensor = TensorOf(placement);
      // An upper bound: JSON can take six bytes for one.
      const int64_t entry =
          (6 * std::ssize(NameOf(placement))) + (20 * std::ssize(tensor.shape)) + 128;
      if (!files.back().empty() &&
          (data + tensor.grid.bytes > max_file_size_ || header + entry > room)) {
        files.emplace_back();
        data = header = 0;
      }
      files.back().push_back(placement);
      data += tensor.grid.bytes;
      header += entry;
    }
    return files;
  }

  absl::Status AddPart(std::string_view part, std::vector<Placement> placements) {
    if (part == kStatePart && placements.empty()) return absl::OkStatus();
    const std::string_view folder = part == kRankCopiesPart ? kStatePart : part;
    if (part != kModelPart) TP_RETURN_IF_ERROR(CheckName("part", folder));
    const std::string_view stem = StemOf(part);
    TP_RETURN_IF_ERROR(CheckName("file stem", stem));
    // A model without tensors gets no metadata, since its file is recognised by its size.
    const auto notes = merge_.notes().find(part);
    const Metadata metadata =
        notes == merge_.notes().end() || placements.empty() ? Metadata() : notes->second.metadata;
    return AddFiles(folder, stem, std::move(placements), metadata);
  }

  absl::Status AddFiles(std::string_view folder, std::string_view stem,
                        std::vector<Placement> placements, const Metadata& metadata) {
    const auto repeated = std::ssize(EncodeSafetensorsHeader({}, metadata));
    const int64_t room = kMaxSafetensorsHeader - kDirectAlignment - repeated;
    TP_ASSIGN_OR_RETURN(auto files, SplitIntoFiles(std::move(placements), room));

    const int count = static_cast<int>(files.size());
    if (!metadata.empty() && (room < repeated || repeated * count > kMaxRepeatedMetadata)) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the metadata takes ", FormatBytes(repeated), " as JSON, too much for the ",
                       count, " headers that it goes into; shorten it, or raise max_file_size"));
    }
    std::map<std::string, std::string> file_by_tensor;
    int64_t part_bytes = 0;
    for (int i = 0; i < count; ++i) {
      const std::string name = TensorFileName(stem, i + 1, count);
      const PlannedFile& file =
          AddTensorFile(JoinPath(folder, name), std::move(files[i]), metadata);
      if (count == 1) return absl::OkStatus();
      for (const Placement& placement : file.placements) file_by_tensor[NameOf(placement)] = name;
      part_bytes += file.size - std::ssize(file.header);
    }
    plan_.indexes[JoinPath(folder, IndexFileName(stem))] =
        EncodeSafetensorsIndex(file_by_tensor, part_bytes);
    return absl::OkStatus();
  }

  const PlannedFile& AddTensorFile(std::string path, std::vector<Placement> placements,
                                   const Metadata& metadata) {
    // Widest first, so that every element is aligned for a reader that maps the file.
    std::ranges::stable_sort(placements, {},
                             [&](const Placement& at) { return -BitWidth(TensorOf(at).dtype); });
    std::vector<SafetensorsEntry> entries;
    entries.reserve(placements.size());
    int64_t end = 0;
    for (Placement& placement : placements) {
      const MergedTensor& tensor = TensorOf(placement);
      placement.offset = end;
      end += tensor.grid.bytes;
      entries.push_back({NameOf(placement), tensor.dtype, tensor.shape, {placement.offset, end}});
    }
    std::string header = EncodeSafetensorsHeader(entries, metadata);
    const auto data_offset = std::ssize(header);
    for (Placement& placement : placements) placement.offset += data_offset;
    return plan_.files.emplace_back(std::move(path), std::move(header), std::move(placements),
                                    data_offset + end);
  }

  bool IsReserved(std::string_view path) const {
    const size_t slash = path.find('/');
    const std::string_view top = path.substr(0, slash);
    if (top == kManifestFile || top == kStatePart) return true;
    if (LooksLikeTensorFile(StemOf(kModelPart), top)) return true;
    return slash != std::string_view::npos && merge_.parts().contains(top) &&
           LooksLikeTensorFile(StemOf(top), path.substr(slash + 1));
  }

  absl::Status Attach(const Placement& placement) {
    const std::string& path = NameOf(placement);
    TP_RETURN_IF_ERROR(CheckFilePath(path));
    if (IsReserved(path)) {
      return absl::InvalidArgumentError(absl::StrCat(
          DescribeTensor(kFilesPart, path), " would shadow one of the checkpoint's own files"));
    }
    plan_.files.push_back({path, "", {placement}, TensorOf(placement).grid.bytes});
    return absl::OkStatus();
  }

  absl::Status FindFolders() {
    // A copy's plan also has the files that a save writes at its commit.
    if (std::ssize(plan_.files) > (max_file_size_ == 0 ? 2 : 1) * kMaxFiles) {
      return absl::ResourceExhaustedError(
          absl::StrCat(plan_.files.size(), " files are more than the limit of ", kMaxFiles,
                       "; attach fewer, or raise max_file_size"));
    }
    std::vector<std::string_view> paths = {kTableFile};
    for (const auto& [path, contents] : plan_.indexes) paths.push_back(path);
    for (const PlannedFile& file : plan_.files) {
      paths.push_back(file.path);
      plan_.bytes += file.size;
    }
    for (const std::string_view path : paths) {
      TP_RETURN_IF_ERROR(CheckFilePath(path));
      for (size_t at = path.find('/'); at != std::string_view::npos; at = path.find('/', at + 1)) {
        plan_.folders.emplace(path.substr(0, at));
      }
    }
    const auto refuse = [](std::string_view path) {
      return absl::InvalidArgumentError(absl::StrCat(
          Quote(path), " cannot name a folder in the checkpoint: it is a file's name"));
    };
    for (const std::string_view path : paths) {
      if (plan_.folders.contains(std::string(path))) return refuse(path);
    }
    for (const std::string& folder : plan_.folders) {
      if (folder == kManifestFile || LooksLikeTensorFile(StemOf(kModelPart), folder)) {
        return refuse(folder);
      }
    }
    return absl::OkStatus();
  }

  const MergePlan& merge_;
  int64_t max_file_size_;
  FilePlan plan_;
};

}  // namespace

absl::StatusOr<FilePlan> FilePlan::OfCopy(const MergePlan& plan) {
  return FilePlanner(plan, /*max_file_size=*/0).PlanCopy();
}

absl::StatusOr<FilePlan> FilePlan::Of(const MergePlan& plan, int64_t max_file_size) {
  if (max_file_size <= 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("max_file_size is ", max_file_size, " and must be positive"));
  }
  return FilePlanner(plan, max_file_size).Plan();
}

}  // namespace tiepoint
