#include "copy/copy_source.h"

#include <functional>
#include <future>
#include <memory>
#include <span>

#include "absl/synchronization/mutex.h"
#include "base/status_macros.h"

namespace tiepoint {

class CopySource::File : public PrefetchedMemory {
 public:
  using Opener = std::function<absl::StatusOr<std::unique_ptr<ReadableFile>>()>;

  File(CopySource& source, int64_t size, Opener open)
      : PrefetchedMemory(source.reads_), source_(source), size_(size), open_(std::move(open)) {}

  absl::Status Read(int64_t offset, std::span<std::byte> out) override {
    return source_.reader_.Reading({}, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const auto file, Opened(std::ssize(out)));
      TP_RETURN_IF_ERROR(file->ReadAt(offset, out));
      source_.bytes_read_ += std::ssize(out);
      return absl::OkStatus();
    });
  }

 private:
  // It closes once all of it has been asked for.
  absl::StatusOr<std::shared_ptr<ReadableFile>> Opened(int64_t asked) {
    const absl::MutexLock lock(mutex_);
    if (file_ == nullptr) {
      TP_ASSIGN_OR_RETURN(file_, open_());
    }
    asked_ += asked;
    return asked_ < size_ ? file_ : std::exchange(file_, nullptr);
  }

  CopySource& source_;
  const int64_t size_;
  const Opener open_;
  absl::Mutex mutex_;
  std::shared_ptr<ReadableFile> file_ ABSL_GUARDED_BY(mutex_);
  int64_t asked_ ABSL_GUARDED_BY(mutex_) = 0;
};

CopySource::CopySource(const CheckpointReader& reader, const v1::ListFilesResponse& listed)
    : reader_(reader) {
  const auto add = [&](const std::string& path, int64_t size, File::Opener open) {
    size_ += size;
    files_.Add(path, Tensor::Whole(DType::kU8, {size},
                                   Memory(std::make_shared<File>(*this, size, std::move(open)))));
  };
  const StoredCheckpoint* stored = &reader.stored();
  for (int number = 0; const FileInfo& file : reader.files())
    add(file.path, file.size,
        [stored, own = number++] { return stored->OpenFile(own, Caching::kDirect); });
  for (const v1::ListFilesResponse::File& file : listed.added())
    add(file.path(), file.size(), [stored, path = file.path()] { return stored->OpenAdded(path); });
}

}  // namespace tiepoint
