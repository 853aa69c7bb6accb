#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "client/load/checkpoint_reader.h"
#include "convert/convert.h"
#include "convert/elements.h"
#include "convert/export_plan.h"
#include "convert/staged_folder.h"
#include "shard/geometry/geometry.h"
#include "store/storage.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;

// Room for one stretch of the widest dtype.
constexpr int64_t kBufferBytes = kElementsAtOnce * 8;

class Exporter {
 public:
  Exporter(const Checkpoint& checkpoint, const ExportPlan& plan,
           const v1::ListFilesResponse& listed, Storage& storage, const Progress& progress)
      : checkpoint_(checkpoint),
        plan_(plan),
        listed_(listed),
        storage_(storage),
        progress_(progress) {
    for (const auto& file : plan.tensor_files) total_ += file.data_bytes;
  }

  absl::Status WriteAll() {
    for (const auto& [path, text] : plan_.texts) TP_RETURN_IF_ERROR(WriteText(path, text));
    for (const std::string& path : plan_.copies) {
      TP_ASSIGN_OR_RETURN(const std::string contents, checkpoint_.ReadFile(path));
      TP_RETURN_IF_ERROR(WriteText(path, contents));
    }
    for (const auto& file : listed_.added()) TP_RETURN_IF_ERROR(CopyAdded(file));
    for (const auto& file : plan_.tensor_files) TP_RETURN_IF_ERROR(WriteTensors(file));
    for (const std::string& folder : folders_) TP_RETURN_IF_ERROR(storage_.SyncDirectory(folder));
    TP_RETURN_IF_ERROR(storage_.SyncDirectory(""));
    // The last chance to be stopped.
    return progress_(done_, total_);
  }

 private:
  absl::Status MakeFolderFor(const std::string& path) {
    const auto [folder, is_new] = folders_.insert(fs::path(path).parent_path());
    return is_new ? storage_.MakeDirectories(*folder) : absl::OkStatus();
  }

  absl::Status WriteText(const std::string& path, const std::string& text) {
    TP_RETURN_IF_ERROR(MakeFolderFor(path));
    return WriteFile(storage_, path, text, WithheldFrom(path));
  }

  // What the checkpoint's file of this path, and the folders above it, keep from others. The
  // export's own folder may exist already, so each file has to.
  uint32_t WithheldFrom(fs::path path) const {
    uint32_t bits = 0;
    for (bool is_top = false; !is_top; path = path.parent_path()) {
      is_top = path.empty();
      if (const auto found = listed_.withheld().find(path.native());
          found != listed_.withheld().end())
        bits |= found->second;
    }
    return bits;
  }

  absl::Status CopyAdded(const v1::ListFilesResponse::File& added) {
    TP_RETURN_IF_ERROR(MakeFolderFor(added.path()));
    TP_ASSIGN_OR_RETURN(const auto source,
                        CheckpointReader::Of(checkpoint_).stored().OpenAdded(added.path()));
    TP_ASSIGN_OR_RETURN(const auto file, storage_.Create(added.path(), source->size()));
    TP_RETURN_IF_ERROR(storage_.Withhold(added.path(), WithheldFrom(added.path())));
    for (int64_t at = 0; at < source->size(); at += kBufferBytes) {
      TP_RETURN_IF_ERROR(progress_(done_, total_));
      const std::span bytes(in_.get(), std::min(kBufferBytes, source->size() - at));
      TP_RETURN_IF_ERROR(source->ReadAt(at, bytes));
      TP_RETURN_IF_ERROR(file->WriteAt(at, bytes));
    }
    return file->Finish();
  }

  absl::Status WriteTensors(const ExportPlan::TensorFile& planned) {
    TP_RETURN_IF_ERROR(MakeFolderFor(planned.path));
    position_ = std::ssize(planned.header);
    TP_ASSIGN_OR_RETURN(file_, storage_.Create(planned.path, position_ + planned.data_bytes));
    uint32_t withheld = 0;
    for (const ExportPlan::Entry& entry : planned.entries)
      withheld |= WithheldFrom(entry.source->file);
    TP_RETURN_IF_ERROR(storage_.Withhold(planned.path, withheld));
    TP_RETURN_IF_ERROR(file_->WriteAt(0, std::as_bytes(std::span(planned.header))));
    for (const ExportPlan::Entry& entry : planned.entries) {
      for (int64_t at = 0, end = Volume(entry.source->shape); at < end; at += kElementsAtOnce) {
        const int64_t count = std::min(kElementsAtOnce, end - at);
        const int64_t room =
            std::max(BytesOf(entry.source->dtype, count), BytesOf(entry.dtype, count));
        if (used_ + room > kBufferBytes) TP_RETURN_IF_ERROR(Flush());
        stretches_.push_back({entry.source, {at, at + count}, &in_[used_]});
        dtypes_.push_back(entry.dtype);
        used_ += room;
      }
    }
    TP_RETURN_IF_ERROR(Flush());
    return file_->Finish();
  }

  absl::Status Flush() {
    TP_RETURN_IF_ERROR(progress_(done_, total_));
    TP_RETURN_IF_ERROR(ReadStretches(checkpoint_, stretches_));
    int64_t length = 0;
    for (size_t i = 0; i < stretches_.size(); ++i) {
      const auto& [source, range, bytes] = stretches_[i];
      const int64_t count = range.end - range.begin;
      if (source->dtype == dtypes_[i]) {
        std::copy_n(bytes, BytesOf(dtypes_[i], count), &out_[length]);
      } else {
        Cast(source->dtype, bytes, dtypes_[i], &out_[length], count);
      }
      length += BytesOf(dtypes_[i], count);
    }
    TP_RETURN_IF_ERROR(file_->WriteAt(position_, std::span(out_.get(), length)));
    position_ += length;
    done_ += length;
    stretches_.clear();
    dtypes_.clear();
    used_ = 0;
    return absl::OkStatus();
  }

  const Checkpoint& checkpoint_;
  const ExportPlan& plan_;
  const v1::ListFilesResponse& listed_;
  Storage& storage_;
  const Progress& progress_;
  std::set<std::string> folders_;
  int64_t done_ = 0;
  int64_t total_ = 0;

  std::unique_ptr<WritableFile> file_;
  int64_t position_ = 0;
  // What is to be read next, and the dtype that each is written in.
  std::vector<Stretch> stretches_;
  std::vector<DType> dtypes_;
  int64_t used_ = 0;
  std::unique_ptr<std::byte[]> in_ = std::make_unique_for_overwrite<std::byte[]>(kBufferBytes);
  std::unique_ptr<std::byte[]> out_ = std::make_unique_for_overwrite<std::byte[]>(kBufferBytes);
};

}  // namespace

absl::StatusOr<std::vector<std::string>> Export(const Checkpoint& checkpoint,
                                                const std::string& folder,
                                                const ExportOptions& options,
                                                const Progress& progress) {
  v1::TensorTable assemblies;
  if (!assemblies.ParseFromString(options.assemblies))
    return absl::InvalidArgumentError("the assemblies for the export are malformed");
  const CheckpointReader& reader = CheckpointReader::Of(checkpoint);
  if (reader.stored().has_assemblies()) assemblies.Clear();
  TP_ASSIGN_OR_RETURN(const Checkpoint published, reader.WithAssemblies(assemblies));
  TP_ASSIGN_OR_RETURN(ExportPlan plan, ExportPlan::Of(checkpoint, published, options));
  TP_ASSIGN_OR_RETURN(v1::ListFilesResponse listed, reader.ListFiles());
  if (!listed.left_out().empty()) plan.remarks.push_back(DescribeLeftOut(checkpoint, listed));
  for (v1::ListFilesResponse::File& file : std::exchange(*listed.mutable_added(), {})) {
    if (plan.TakesAdded(file.path(), options)) *listed.add_added() = std::move(file);
  }
  TP_RETURN_IF_ERROR(WriteStagedFolder(folder, [&](Storage& storage) {
    return Exporter(published, plan, listed, storage, progress).WriteAll();
  }));
  return std::move(plan.remarks);
}

}  // namespace tiepoint
