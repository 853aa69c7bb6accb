#include "tests/support/faulty_storage.h"

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/status_macros.h"

namespace tiepoint::testing {
namespace {

class HookedFile : public WritableFile {
 public:
  HookedFile(std::unique_ptr<WritableFile> file, std::string_view path, StorageHook hook)
      : file_(std::move(file)), path_(path), hook_(std::move(hook)) {}

  absl::Status WriteAt(int64_t offset, std::span<const std::byte> bytes) override {
    if (const absl::Status failure = hook_("write", path_); !failure.ok()) {
      file_->WriteAt(offset, bytes.first(bytes.size() / 2)).IgnoreError();
      return failure;
    }
    return file_->WriteAt(offset, bytes);
  }

  absl::Status Finish() override {
    TP_RETURN_IF_ERROR(hook_("finish", path_));
    return file_->Finish();
  }

 private:
  std::unique_ptr<WritableFile> file_;
  std::string path_;
  StorageHook hook_;
};

class HookedFolder : public EnteredFolder {
 public:
  HookedFolder(std::unique_ptr<EnteredFolder> real, StorageHook hook)
      : real_(std::move(real)), hook_(std::move(hook)) {}

  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(std::string_view inner) override {
    return real_->Open(inner);
  }
  absl::Status MoveIn(std::string_view outer, std::string_view inner, uint32_t withheld) override {
    TP_RETURN_IF_ERROR(hook_("move in", inner));
    return real_->MoveIn(outer, inner, withheld);
  }
  absl::Status MoveOut(std::string_view inner, std::string_view outer) override {
    TP_RETURN_IF_ERROR(hook_("move out", inner));
    return real_->MoveOut(inner, outer);
  }
  absl::Status SyncDirectory(std::string_view inner) override {
    TP_RETURN_IF_ERROR(hook_("sync within", inner));
    return real_->SyncDirectory(inner);
  }

 private:
  std::unique_ptr<EnteredFolder> real_;
  StorageHook hook_;
};

class HookedStorage : public Storage {
 public:
  HookedStorage(std::shared_ptr<Storage> real, StorageHook hook, int requests_at_once = 1)
      : real_(std::move(real)), hook_(std::move(hook)), requests_at_once_(requests_at_once) {}

  StorageTraits traits() const override { return {.requests_at_once = requests_at_once_}; }
  const CommitProtocol& commit_protocol() const override { return real_->commit_protocol(); }
  std::string Locate(std::string_view path) const override { return real_->Locate(path); }
  absl::StatusOr<bool> Exists(std::string_view path) override { return real_->Exists(path); }
  absl::StatusOr<FileStatus> Stat(std::string_view path) override { return real_->Stat(path); }
  absl::StatusOr<bool> IsLeased(std::string_view path) override { return real_->IsLeased(path); }

  absl::StatusOr<std::vector<std::string>> List(std::string_view directory) override {
    return real_->List(directory);
  }

  absl::StatusOr<std::vector<Subfolder>> Survey(std::string_view directory,
                                                std::string_view file) override {
    return real_->Survey(directory, file);
  }

  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(std::string_view path,
                                                     Caching caching) override {
    return real_->Open(path, caching);
  }

  absl::StatusOr<std::unique_ptr<WritableFile>> Create(std::string_view path,
                                                       int64_t size) override {
    TP_RETURN_IF_ERROR(hook_("create", path));
    TP_ASSIGN_OR_RETURN(auto file, real_->Create(path, size));
    return std::make_unique<HookedFile>(std::move(file), path, hook_);
  }

  absl::StatusOr<std::unique_ptr<WritableFile>> Reopen(const SharedFile& shared,
                                                       int64_t window_size) override {
    TP_RETURN_IF_ERROR(hook_("reopen", shared.path));
    TP_ASSIGN_OR_RETURN(auto file, real_->Reopen(shared, window_size));
    return std::make_unique<HookedFile>(std::move(file), shared.path, hook_);
  }
  absl::Status MakeDirectories(std::string_view directory) override {
    TP_RETURN_IF_ERROR(hook_("mkdirs", directory));
    return real_->MakeDirectories(directory);
  }

  absl::Status MakeDirectory(std::string_view directory) override {
    TP_RETURN_IF_ERROR(hook_("mkdir", directory));
    return real_->MakeDirectory(directory);
  }

  absl::Status SyncDirectory(std::string_view directory) override {
    TP_RETURN_IF_ERROR(hook_("sync", directory));
    return real_->SyncDirectory(directory);
  }

  absl::Status Rename(std::string_view from, std::string_view to) override {
    TP_RETURN_IF_ERROR(hook_("rename", to));
    return real_->Rename(from, to);
  }

  absl::Status Withhold(std::string_view path, uint32_t bits) override {
    return real_->Withhold(path, bits);
  }

  absl::Status Link(std::string_view from, std::string_view to) override {
    TP_RETURN_IF_ERROR(hook_("link", to));
    return real_->Link(from, to);
  }

  absl::StatusOr<std::unique_ptr<EnteredFolder>> Enter(std::string_view directory) override {
    TP_RETURN_IF_ERROR(hook_("enter", directory));
    TP_ASSIGN_OR_RETURN(auto folder, real_->Enter(directory));
    return std::make_unique<HookedFolder>(std::move(folder), hook_);
  }
  absl::Status Exchange(std::string_view a, std::string_view b) override {
    TP_RETURN_IF_ERROR(hook_("exchange", b));
    return real_->Exchange(a, b);
  }

  absl::Status Remove(std::string_view path) override {
    TP_RETURN_IF_ERROR(hook_("remove", path));
    return real_->Remove(path);
  }

  absl::StatusOr<bool> RemoveIfEmpty(std::string_view directory) override {
    TP_RETURN_IF_ERROR(hook_("rmdir", directory));
    return real_->RemoveIfEmpty(directory);
  }

  absl::StatusOr<std::unique_ptr<Lease>> TakeLease(std::string_view path) override {
    TP_RETURN_IF_ERROR(hook_("lease", path));
    return real_->TakeLease(path);
  }

 private:
  std::shared_ptr<Storage> real_;
  StorageHook hook_;
  int requests_at_once_;
};

class ObservedLease : public Lease {
 public:
  ObservedLease(std::unique_ptr<Lease> lease, std::string_view path, StorageObserver observer)
      : lease_(std::move(lease)), path_(path), observer_(std::move(observer)) {}
  ~ObservedLease() override { observer_("release", path_); }

 private:
  std::unique_ptr<Lease> lease_;
  std::string path_;
  StorageObserver observer_;
};

class ObservedStorage : public HookedStorage {
 public:
  ObservedStorage(std::shared_ptr<Storage> real, StorageObserver observer)
      : HookedStorage(std::move(real),
                      [observer](std::string_view call, std::string_view path) {
                        observer(call, path);
                        return absl::OkStatus();
                      }),
        observer_(std::move(observer)) {}

  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(std::string_view path,
                                                     Caching caching) override {
    observer_("open", path);
    return HookedStorage::Open(path, caching);
  }

  absl::StatusOr<std::unique_ptr<Lease>> TakeLease(std::string_view path) override {
    TP_ASSIGN_OR_RETURN(auto lease, HookedStorage::TakeLease(path));
    return std::make_unique<ObservedLease>(std::move(lease), path, observer_);
  }

 private:
  StorageObserver observer_;
};

}  // namespace

std::shared_ptr<Storage> WithObserver(std::shared_ptr<Storage> storage, StorageObserver observer) {
  return std::make_shared<ObservedStorage>(std::move(storage), std::move(observer));
}

std::shared_ptr<Storage> WithHook(std::shared_ptr<Storage> storage, StorageHook hook,
                                  int requests_at_once) {
  return std::make_shared<HookedStorage>(std::move(storage), std::move(hook), requests_at_once);
}

}  // namespace tiepoint::testing
