#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "convert/convert.h"
#include "convert/elements.h"
#include "convert/new_folders.h"
#include "convert/other_files.h"
#include "tiepoint/client/checkpointer.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {
namespace {

// A save asks for a few MiB at a time, so the file is never in memory.
class FileMemory : public IndirectMemory {
 public:
  FileMemory(const TensorInfo& tensor, std::atomic<int64_t>& done) : tensor_(tensor), done_(done) {}

  absl::Status Read(int64_t byte_offset, std::span<std::byte> out) override {
    done_ += std::ssize(out);
    return ModelFolder::Read(tensor_, byte_offset, out);
  }

  absl::Status Write(int64_t /*byte_offset*/, std::span<const std::byte> /*in*/) override {
    return absl::InternalError("an import does not write to its source");
  }

 private:
  const TensorInfo& tensor_;
  std::atomic<int64_t>& done_;
};

}  // namespace

absl::StatusOr<Info> Import(const ModelFolder& source, const std::string& target,
                            const std::string& name, const ConnectOptions& connect,
                            const SaveOptions& options, const Progress& progress) {
  if (source.tensors.empty()) {
    return absl::NotFoundError(
        absl::StrCat(Quote(source.path), " holds no tensors, so there is nothing to import"));
  }
  State state{.values = source.values};
  for (const auto& [attached, path] : source.others.attachments) {
    TP_ASSIGN_OR_RETURN(state.files[attached], ReadAttachment(path));
  }
  for (const auto& [part, stem] : source.stems) PartOf(state, part).file_stem = stem;
  for (const auto& [part, metadata] : source.metadata)
    PartOf(state, part).notes.metadata = metadata;
  std::atomic<int64_t> done = 0;
  int64_t total = 0;
  std::map<std::pair<std::string, std::string>, std::shared_ptr<FileMemory>> memories;
  for (const TensorInfo& tensor : source.tensors) {
    auto& memory = memories[{tensor.part, tensor.kept_name}];
    if (memory == nullptr) {
      memory = std::make_shared<FileMemory>(tensor, done);
      total += tensor.size;
    }
    StateDict& dict = PartOf(state, tensor.part);
    dict.Add(tensor.name, Tensor::Whole(tensor.dtype, tensor.shape, Memory(memory)));
    if (tensor.name != tensor.kept_name) dict.ties.push_back({{tensor.kept_name, tensor.name}});
  }

  absl::Status stopped;
  SaveOptions watched = options;
  watched.wait.interrupted = [&] {
    stopped.Update(progress(done, total));
    return !stopped.ok();
  };
  absl::Cleanup clear = [folders = NewFolders::OfRun(target)] { folders.RemoveIfEmpty(); };
  TP_ASSIGN_OR_RETURN(const auto checkpointer, Checkpointer::Join(target, {.connect = connect}));
  absl::StatusOr<Info> info = checkpointer->Save(name, state, watched);
  if (absl::IsCancelled(info.status())) TP_RETURN_IF_ERROR(stopped);
  if (info.ok()) std::move(clear).Cancel();
  return info;
}

}  // namespace tiepoint
