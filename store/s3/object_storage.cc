#include "store/s3/object_storage.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "base/posix.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/s3/object_commit.h"

namespace tiepoint {
namespace {

constexpr absl::Duration kRenewal = absl::Seconds(20);
constexpr absl::Duration kExpiry = absl::Minutes(3);

class ObjectReader : public ReadableFile {
 public:
  ObjectReader(std::shared_ptr<Bucket> bucket, std::string_view key, Bucket::Object object)
      : bucket_(std::move(bucket)), key_(key), object_(std::move(object)) {}

  int64_t size() const override { return object_.size; }

  absl::Status ReadAt(int64_t offset, std::span<std::byte> out) const override {
    if (out.empty()) return absl::OkStatus();
    if (offset + std::ssize(out) > size()) {
      return absl::DataLossError(
          absl::StrCat(Quote(bucket_->Locate(key_)), " ends at byte ", size()));
    }
    return bucket_->Read(key_, object_.version, offset, out);
  }

 private:
  const std::shared_ptr<Bucket> bucket_;
  const std::string key_;
  const Bucket::Object object_;
};

class SmallObject : public WritableFile {
 public:
  SmallObject(std::shared_ptr<Bucket> bucket, std::string_view key, int64_t size)
      : bucket_(std::move(bucket)), key_(key), contents_(size, '\0') {}

  absl::Status WriteAt(int64_t offset, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, reinterpret_cast<std::byte*>(contents_.data()) + offset);
    return absl::OkStatus();
  }

  absl::Status Finish() override { return bucket_->Put(key_, contents_, Bucket::kIfAbsent); }

 private:
  const std::shared_ptr<Bucket> bucket_;
  const std::string key_;
  std::string contents_;
};

// Each window is a part.
class Upload : public WritableFile {
 public:
  Upload(std::shared_ptr<Bucket> bucket, SharedFile file, int64_t part_size)
      : bucket_(std::move(bucket)), file_(std::move(file)), part_size_(part_size) {}

  absl::Status WriteAt(int64_t offset, std::span<const std::byte> bytes) override {
    const int number = static_cast<int>(offset / part_size_) + 1;
    TP_ASSIGN_OR_RETURN(std::string receipt,
                        bucket_->UploadPart(file_.path, file_.upload, number, bytes));
    const absl::MutexLock lock(mutex_);
    receipts_[offset] = std::move(receipt);
    return absl::OkStatus();
  }

  // A part is durable once it has been received.
  absl::Status Finish() override { return absl::OkStatus(); }

  std::string Receipt(int64_t offset) const override {
    const absl::MutexLock lock(mutex_);
    return receipts_.at(offset);
  }

 private:
  const std::shared_ptr<Bucket> bucket_;
  const SharedFile file_;
  const int64_t part_size_;
  mutable absl::Mutex mutex_;
  std::map<int64_t, std::string> receipts_ ABSL_GUARDED_BY(mutex_);
};

std::string HostPrefix() { return absl::StrCat("tiepoint-lease-", HostId(), "-"); }

// Invalid if the name is held already.
Descriptor Bind(std::string_view name) {
  SocketAddress address(name);
  Descriptor fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return fd.valid() && bind(fd.get(), address.get(), address.size) == 0 ? std::move(fd)
                                                                        : Descriptor();
}

bool IsSeenDead(const Bucket::Object& lease) {
  return lease.contents.starts_with(HostPrefix()) && Bind(lease.contents).valid();
}

class ObjectLease : public Lease {
 public:
  ObjectLease(std::shared_ptr<Bucket> bucket, std::string_view key)
      : bucket_(std::move(bucket)), key_(key), socket_(Bind(socket_name_)) {
    if (!socket_.valid()) socket_name_.clear();
    renewer_ = std::thread([this] {
      while (!released_.WaitForNotificationWithTimeout(kRenewal)) Renew().IgnoreError();
    });
  }

  ~ObjectLease() override {
    released_.Notify();
    renewer_.join();
    bucket_->Delete(key_).IgnoreError();
  }

  absl::Status Renew() { return bucket_->Put(key_, socket_name_, Bucket::kAlways); }

 private:
  const std::shared_ptr<Bucket> bucket_;
  const std::string key_;
  std::string socket_name_ = HostPrefix() + RandomId();
  const Descriptor socket_;
  absl::Notification released_;
  std::thread renewer_;
};

class ObjectStorage : public Storage {
 public:
  explicit ObjectStorage(std::shared_ptr<Bucket> bucket) : bucket_(std::move(bucket)) {}

  std::string Locate(std::string_view path) const override { return bucket_->Locate(path); }

  absl::StatusOr<bool> Exists(std::string_view path) override {
    const absl::Status status = bucket_->Head(path).status();
    if (status.ok()) return true;
    // Also for a refusal, as the answer to a HEAD has no room to say why.
    TP_ASSIGN_OR_RETURN(const Bucket::Tree below, bucket_->ListTree(path));
    if (!absl::IsNotFound(status)) return status;
    return !below.empty();
  }

  absl::StatusOr<FileStatus> Stat(std::string_view path) override {
    const absl::StatusOr<Bucket::Object> object = bucket_->Head(path);
    if (absl::IsNotFound(object.status())) return FileStatus();
    TP_RETURN_IF_ERROR(object.status());
    return FileStatus{FileStatus::Kind::kFile, object->size, object->modified, object->modified};
  }

  absl::StatusOr<std::vector<Subfolder>> Survey(std::string_view directory,
                                                std::string_view file) override {
    TP_ASSIGN_OR_RETURN(const Bucket::Tree tree, bucket_->ListTree(directory));
    std::vector<Subfolder> found;
    for (const auto& [key, object] : tree.objects) {
      const auto [name, path] =
          std::pair<std::string, std::string>(absl::StrSplit(key, absl::MaxSplits('/', 1)));
      if (path.empty() || tree.skipped.contains(name)) continue;
      if (found.empty() || found.back().name != name) found.emplace_back(name).sizes.emplace();
      found.back().sizes->emplace(path, object.size);
      if (path == file) found.back().version = object.version;
    }
    std::erase_if(found,
                  [&](const Subfolder& one) { return !one.sizes->contains(std::string(file)); });
    for (const std::string& name : tree.skipped) {
      const auto object = bucket_->Head(JoinPath(JoinPath(directory, name), file));
      if (object.ok()) found.push_back({name, object->version});
      if (!absl::IsNotFound(object.status())) TP_RETURN_IF_ERROR(object.status());
    }
    return found;
  }

  absl::StatusOr<std::vector<std::string>> List(std::string_view directory) override {
    TP_ASSIGN_OR_RETURN(std::vector<std::string> names, bucket_->List(directory));
    for (std::string& name : names) {
      if (name.ends_with('/')) name.pop_back();
    }
    std::ranges::sort(names);
    names.erase(std::ranges::unique(names).begin(), names.end());
    return names;
  }

  absl::StatusOr<std::vector<std::string>> ListFolders(std::string_view directory) override {
    TP_ASSIGN_OR_RETURN(std::vector<std::string> names, bucket_->List(directory));
    std::erase_if(names, [](const std::string& name) { return name == "/" || name.back() != '/'; });
    for (std::string& name : names) name.pop_back();
    std::ranges::sort(names);
    return names;
  }

  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(std::string_view path,
                                                     Caching /*caching*/) override {
    TP_ASSIGN_OR_RETURN(Bucket::Object object, bucket_->Head(path));
    return std::make_unique<ObjectReader>(bucket_, path, std::move(object));
  }

  absl::StatusOr<std::unique_ptr<WritableFile>> Create(std::string_view path,
                                                       int64_t size) override {
    return std::make_unique<SmallObject>(bucket_, path, size);
  }

  absl::Status Mark(std::string_view path) override { return WriteFile(*this, path, ""); }

  absl::StatusOr<std::unique_ptr<WritableFile>> Reopen(const SharedFile& file,
                                                       int64_t window_size) override {
    return std::make_unique<Upload>(bucket_, file, window_size);
  }

  absl::Status MakeDirectories(std::string_view /*directory*/) override { return absl::OkStatus(); }
  absl::Status MakeDirectory(std::string_view /*directory*/) override { return absl::OkStatus(); }
  absl::Status SyncDirectory(std::string_view /*directory*/) override { return absl::OkStatus(); }

  absl::Status Rename(std::string_view from, std::string_view /*to*/) override {
    return StorageError(ENOSYS, "rename", Locate(from));
  }

  absl::Status Exchange(std::string_view a, std::string_view b) override { return Rename(a, b); }

  absl::Status Remove(std::string_view path) override {
    TP_ASSIGN_OR_RETURN(const std::vector<std::string> names, List(path));
    for (const std::string& name : names) TP_RETURN_IF_ERROR(Remove(JoinPath(path, name)));
    return bucket_->Delete(path);
  }

  absl::StatusOr<bool> RemoveIfEmpty(std::string_view directory) override {
    TP_ASSIGN_OR_RETURN(const Bucket::Tree below, bucket_->ListTree(directory));
    return below.empty();
  }

  absl::StatusOr<std::unique_ptr<Lease>> TakeLease(std::string_view path) override {
    auto lease = std::make_unique<ObjectLease>(bucket_, path);
    TP_RETURN_IF_ERROR(lease->Renew());
    return lease;
  }

  absl::StatusOr<bool> IsLeased(std::string_view path) override {
    const absl::StatusOr<Bucket::Object> lease = bucket_->Get(path);
    if (absl::IsNotFound(lease.status())) return false;
    TP_RETURN_IF_ERROR(lease.status());
    return lease->age <= kExpiry && !IsSeenDead(*lease);
  }

  StorageTraits traits() const override {
    return {.is_file_system = false,
            .requests_at_once = kRequestsAtOnce,
            .smallest_window = kSmallestPart,
            .most_windows = kMostParts};
  }
  const CommitProtocol& commit_protocol() const override { return ObjectCommit::Get(); }
  Bucket& bucket() { return *bucket_; }

 private:
  const std::shared_ptr<Bucket> bucket_;
};

}  // namespace

Bucket& BucketOf(Storage& storage) { return dynamic_cast<ObjectStorage&>(storage).bucket(); }

absl::StatusOr<bool> MayHolderLive(Storage& storage, std::string_view lease) {
  const absl::StatusOr<Bucket::Object> object = BucketOf(storage).Get(lease);
  if (absl::IsNotFound(object.status())) return false;
  TP_RETURN_IF_ERROR(object.status());
  return !IsSeenDead(*object);
}

std::shared_ptr<Storage> MakeObjectStorage(std::shared_ptr<Bucket> bucket) {
  return std::make_shared<ObjectStorage>(std::move(bucket));
}

}  // namespace tiepoint
