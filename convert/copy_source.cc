#include "convert/copy_source.h"

#include <future>
#include <memory>
#include <span>

#include "absl/synchronization/mutex.h"
#include "base/status_macros.h"
#include "shard/geometry/device_memory.h"

namespace tiepoint {

class CopySource::File : public DeviceMemory {
 public:
  File(CopySource& source, int number) : source_(source), number_(number) {}

  absl::Status Read(int64_t offset, std::span<std::byte> out) override {
    return source_.reader_.Reading({}, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const auto file, Opened(std::ssize(out)));
      TP_RETURN_IF_ERROR(file->ReadAt(offset, out));
      source_.bytes_read_ += std::ssize(out);
      return absl::OkStatus();
    });
  }

  absl::Status Write(int64_t /*offset*/, std::span<const std::byte> /*in*/) override {
    return absl::InternalError("a copy does not write to its source");
  }

  absl::StatusOr<std::span<std::byte>> Pinned(int64_t size) override {
    if (std::ssize(source_.ring_.bytes()) < size) {
      TP_ASSIGN_OR_RETURN(source_.ring_, Mapping::Create(size));
    }
    return source_.ring_.bytes();
  }

  absl::Status StartRead(int64_t offset, std::span<std::byte> out) override {
    source_.reads_[out.data()] = std::async(std::launch::async, &File::Read, this, offset, out);
    return absl::OkStatus();
  }

  absl::Status AwaitRead(std::span<std::byte> out) override {
    return source_.reads_.extract(out.data()).mapped().get();
  }

 private:
  // It closes once all of it has been asked for.
  absl::StatusOr<std::shared_ptr<ReadableFile>> Opened(int64_t asked) {
    const absl::MutexLock lock(mutex_);
    if (file_ == nullptr) {
      TP_ASSIGN_OR_RETURN(file_, source_.reader_.stored().OpenFile(number_, Caching::kDirect));
    }
    asked_ += asked;
    return asked_ < file_->size() ? file_ : std::exchange(file_, nullptr);
  }

  CopySource& source_;
  const int number_;
  absl::Mutex mutex_;
  std::shared_ptr<ReadableFile> file_ ABSL_GUARDED_BY(mutex_);
  int64_t asked_ ABSL_GUARDED_BY(mutex_) = 0;
};

CopySource::CopySource(const CheckpointReader& reader) : reader_(reader) {
  for (int number = 0; const FileInfo& file : reader.files()) {
    files_.Add(file.path, Tensor::Whole(DType::kU8, {file.size},
                                        Memory(std::make_shared<File>(*this, number++))));
  }
}

}  // namespace tiepoint
