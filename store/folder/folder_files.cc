#include "store/folder/folder_files.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/posix.h"
#include "base/text.h"

namespace tiepoint {
namespace {

// Below this, the page cache is as quick.
constexpr int64_t kSmallestDirect = 64 << 10;

// One file, open both ways.
class TwoWayFile {
 public:
  TwoWayFile(std::string path, Descriptor cached)
      : path_(std::move(path)), cached_(std::move(cached)) {}

  // Through /proc, so that it is the same file even if the path has just been replaced. Where this
  // fails, as without O_DIRECT, the cached descriptor does all.
  void OpenDirect(int access) {
    const std::string self = absl::StrCat("/proc/self/fd/", cached_.get());
    direct_ = Descriptor(open(self.c_str(), access | O_DIRECT | O_CLOEXEC));
    use_direct_ = direct_.valid();
  }

  // `call` is pread or pwrite.
  template <typename Byte, typename Call>
  absl::Status Move(int64_t offset, std::span<Byte> bytes, std::string_view verb, Call call) const {
    while (!bytes.empty()) {
      const bool direct =
          use_direct_ && std::ssize(bytes) >= kSmallestDirect &&
          (offset | reinterpret_cast<intptr_t>(bytes.data())) % kDirectAlignment == 0;
      const size_t length =
          direct ? bytes.size() / kDirectAlignment * kDirectAlignment : bytes.size();
      const ssize_t done =
          call(direct ? direct_.get() : cached_.get(), bytes.data(), length, offset);
      if (done > 0) {
        offset += done;
        bytes = bytes.subspan(done);
      } else if (done == 0) {
        return absl::DataLossError(absl::StrCat(Quote(path_), " ends at byte ", offset));
      } else if (direct && errno == EINVAL) {
        use_direct_ = false;  // The file system takes O_DIRECT, but with another alignment.
      } else if (errno != EINTR) {
        // ESTALE: another client of NFS has removed it.
        return StorageError(errno == ESTALE ? ENOENT : errno, verb, path_);
      }
    }
    return absl::OkStatus();
  }

  absl::Status SyncAndClose() {
    // Never retried: after a failed sync the kernel may have dropped the dirty pages.
    if (fsync(cached_.get()) != 0) return StorageError(errno, "sync", path_);
    if (!direct_.Close() || !cached_.Close()) return StorageError(errno, "close", path_);
    return absl::OkStatus();
  }

 private:
  std::string path_;
  Descriptor cached_;
  Descriptor direct_;
  mutable std::atomic<bool> use_direct_ = false;
};

// The file system of `fd`, if that is a tmpfs.
std::optional<struct statfs> TmpfsOf(int fd) {
  struct statfs store{};
  if (fstatfs(fd, &store) != 0 || store.f_type != TMPFS_MAGIC) return std::nullopt;
  return store;
}

// With the space set aside, a full disk shows at once and direct writes run side by side. Returns
// an errno, or 0.
int Reserve(int fd, int64_t size) {
  // On tmpfs it would take every page now, on one core, while all ranks wait.
  if (const std::optional<struct statfs> store = TmpfsOf(fd)) {
    const bool fits =
        store->f_blocks == 0 || std::cmp_less_equal(size / store->f_bsize, store->f_bavail);
    if (!fits) return ENOSPC;
    return TEMP_FAILURE_RETRY(ftruncate(fd, size)) == 0 ? 0 : errno;
  }
  if (TEMP_FAILURE_RETRY(fallocate(fd, 0, 0, size)) == 0) return 0;
  return errno == EOPNOTSUPP || errno == ENOSYS || errno == EINVAL ? 0 : errno;
}

class FolderReadableFile : public ReadableFile {
 public:
  FolderReadableFile(std::string path, Descriptor fd, int64_t size, Caching caching)
      : file_(std::move(path), std::move(fd)), size_(size) {
    if (caching == Caching::kDirect && size >= kSmallestDirect) file_.OpenDirect(O_RDONLY);
  }

  int64_t size() const override { return size_; }

  absl::Status ReadAt(int64_t offset, std::span<std::byte> out) const override {
    return file_.Move(offset, out, "read", pread);
  }

 private:
  TwoWayFile file_;
  int64_t size_;
};

class FolderWritableFile : public WritableFile {
 public:
  FolderWritableFile(std::string path, Descriptor fd, int64_t size)
      : takes_turns_(size >= kSmallestDirect && TmpfsOf(fd.get())),
        file_(std::move(path), std::move(fd)) {
    if (size >= kSmallestDirect) file_.OpenDirect(O_WRONLY);
  }

  absl::Status WriteAt(int64_t offset, std::span<const std::byte> bytes) override {
    const absl::MutexLockMaybe turn(takes_turns_ ? &mutex_ : nullptr);
    return file_.Move(offset, bytes, "write", pwrite);
  }

  absl::Status Finish() override { return file_.SyncAndClose(); }

 private:
  // tmpfs lets one writer into a file at a time, and the others would spin in the kernel.
  const bool takes_turns_;
  absl::Mutex mutex_;
  TwoWayFile file_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ReadableFile>> OpenFolderFile(const RootedPath& place,
                                                             Caching caching) {
  // O_NONBLOCK, so that a FIFO in a file's place cannot hang us. Regular files ignore it.
  Descriptor fd = place.Open(O_RDONLY | O_NONBLOCK);
  if (!fd.valid() && errno == ENOTDIR) errno = ENOENT;
  if (!fd.valid()) return place.Failed("open");
  struct stat status{};
  if (fstat(fd.get(), &status) != 0) {
    if (errno == ESTALE) errno = ENOENT;
    return place.Failed("examine");
  }
  if (!S_ISREG(status.st_mode)) {
    return absl::DataLossError(absl::StrCat(Quote(place.shown()), " is not a regular file"));
  }
  return std::make_unique<FolderReadableFile>(place.shown(), std::move(fd), status.st_size,
                                              caching);
}

absl::StatusOr<std::unique_ptr<WritableFile>> CreateFolderFile(const RootedPath& place,
                                                               int64_t size) {
  Descriptor fd = place.Open(O_WRONLY | O_CREAT | O_EXCL);
  if (!fd.valid()) return place.Failed("create");
  if (const int error = size < kSmallestDirect ? 0 : Reserve(fd.get(), size)) {
    return StorageError(error, absl::StrCat("reserve ", FormatBytes(size), " for"), place.shown());
  }
  return std::make_unique<FolderWritableFile>(place.shown(), std::move(fd), size);
}

absl::StatusOr<std::unique_ptr<WritableFile>> ReopenFolderFile(const RootedPath& place,
                                                               int64_t size) {
  Descriptor fd = place.Open(O_WRONLY | O_NONBLOCK);
  if (!fd.valid()) return place.Failed("open");
  return std::make_unique<FolderWritableFile>(place.shown(), std::move(fd), size);
}

}  // namespace tiepoint
