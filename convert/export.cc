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
  Exporter(const Checkpoint& checkpoint, const ExportPlan& plan, Storage& storage,
           const Progress& progress)
      : checkpoint_(checkpoint), plan_(plan), storage_(storage), progress_(progress) {
    for (const auto& file : plan.tensor_files) total_ += file.data_bytes;
  }

  absl::Status WriteAll() {
    for (const auto& [path, text] : plan_.texts) TP_RETURN_IF_ERROR(WriteText(path, text));
    for (const std::string& path : plan_.copies) {
      TP_ASSIGN_OR_RETURN(const std::string contents, checkpoint_.ReadFile(path));
      TP_RETURN_IF_ERROR(WriteText(path, contents));
    }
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
    return WriteFile(storage_, path, text);
  }

  absl::Status WriteTensors(const ExportPlan::TensorFile& planned) {
    TP_RETURN_IF_ERROR(MakeFolderFor(planned.path));
    position_ = std::ssize(planned.header);
    TP_ASSIGN_OR_RETURN(file_, storage_.Create(planned.path, position_ + planned.data_bytes));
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
  TP_ASSIGN_OR_RETURN(ExportPlan plan, ExportPlan::Of(published, options));
  TP_RETURN_IF_ERROR(WriteStagedFolder(folder, [&](Storage& storage) {
    return Exporter(published, plan, storage, progress).WriteAll();
  }));
  return std::move(plan.remarks);
}

}  // namespace tiepoint
