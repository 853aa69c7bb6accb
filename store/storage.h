#ifndef TIEPOINT_STORE_STORAGE_H_
#define TIEPOINT_STORE_STORAGE_H_

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace tiepoint {

// Reads and writes whose offset and buffer are multiples of this can go past the page cache.
inline constexpr int64_t kDirectAlignment = 4096;

// Whether reads should go through the host's cache: worth it only if the bytes are read again.
enum class Caching { kCached, kDirect };

// Threads may share a file.
class ReadableFile {
 public:
  virtual ~ReadableFile() = default;
  virtual int64_t size() const = 0;
  // Fills all of `out`. kDataLoss if the file ends first.
  virtual absl::Status ReadAt(int64_t offset, std::span<std::byte> out) const = 0;
};

// A new file of a known size, written once in windows. Threads may write windows at once, in any
// order, which is also how an object store takes the parts of an upload.
class WritableFile {
 public:
  virtual ~WritableFile() = default;
  virtual absl::Status WriteAt(int64_t offset, std::span<const std::byte> bytes) = 0;
  // Makes the contents durable, though not yet the name, and closes the file.
  virtual absl::Status Finish() = 0;

  // What an object store wants to be shown, at the commit, for the window written at `offset`.
  virtual std::string Receipt(int64_t /*offset*/) const { return ""; }
};

// A file that an attempt has begun, for writers in any process to fill.
struct SharedFile {
  std::string path;
  int64_t size = 0;
  std::string upload;  // in an object store
};

// What lies at a path. A symbolic link there is not followed.
struct FileStatus {
  enum class Kind { kAbsent, kFile, kFolder, kLink, kOther };

  Kind kind = Kind::kAbsent;
  int64_t size = 0;
  absl::Time written;
  // Unlike `written`, this cannot be set, and it moves when the file is renamed.
  absl::Time changed;
  // Equal for two names of one file. 0 if unknown.
  uint64_t inode = 0;
  // The permission bits of group and others that it lacks.
  uint32_t withheld = 0;
  // The unit in which the file system likes a file to be written. 0 if unknown.
  int64_t block_size = 0;
};

// An entry of a directory that may be a folder with a certain file in it.
struct Subfolder {
  std::string name;
  // Differs whenever that file does. Empty if that cannot be promised.
  std::string version;
  // The size of each file below it, where listing has told that at no cost.
  std::optional<std::map<std::string, int64_t>> sizes;
};

// A folder that stays the same one, wherever it is moved and whatever takes its name. `inner` is a
// path within it, and `outer` one in the storage. No symbolic link is followed.
class EnteredFolder {
 public:
  virtual ~EnteredFolder() = default;
  virtual absl::StatusOr<std::unique_ptr<ReadableFile>> Open(std::string_view inner) = 0;
  // Moves a file in, atomically replacing any that is there. It gets the owner and the permissions
  // of its new folder, without the bits `withheld`.
  virtual absl::Status MoveIn(std::string_view outer, std::string_view inner,
                              uint32_t withheld) = 0;
  virtual absl::Status MoveOut(std::string_view inner, std::string_view outer) = 0;
  virtual absl::Status SyncDirectory(std::string_view inner) = 0;
};

class CommitProtocol;

// How storages differ, for those who work with any.
struct StorageTraits {
  // Otherwise it is an object store: making and syncing a directory does nothing, renaming is not
  // offered, and the store checks the bytes of each window.
  bool is_file_system = true;
  // How many small requests it answers as quickly as one.
  int requests_at_once = 1;
  // The limits on the windows of one file, of which the last may be smaller.
  int64_t smallest_window = 0;
  int64_t most_windows = std::numeric_limits<int32_t>::max();
};

// A sign of life that others can see. It is renewed for as long as the object exists.
class Lease {
 public:
  virtual ~Lease() = default;
  // It is known to protect nothing any more.
  virtual bool lost() const { return false; }
};

// Every storage call goes through this interface. Paths are relative to its root, joined by '/',
// and validated by the caller. Threads may share it. A call sees what other hosts did before it.
//
// Failures have ErrorKind::kStorage, with kNotFound for an absent path and kAlreadyExists for a
// taken one.
class Storage {
 public:
  virtual ~Storage() = default;

  // The path as a user or another process would give it.
  virtual std::string Locate(std::string_view path) const = 0;

  virtual absl::StatusOr<bool> Exists(std::string_view path) = 0;
  virtual absl::StatusOr<FileStatus> Stat(std::string_view path) = 0;
  // Those entries that may hold `file`, in any order. It reads no file.
  virtual absl::StatusOr<std::vector<Subfolder>> Survey(std::string_view directory,
                                                        std::string_view file);
  // The folder that holds what a symbolic link leads to. Null if that is not followed.
  virtual std::shared_ptr<Storage> AroundTargetOf(std::string_view /*link*/) { return nullptr; }
  // The names in a directory, sorted; none if it is absent.
  virtual absl::StatusOr<std::vector<std::string>> List(std::string_view directory) = 0;
  // The same, but only the subfolders, and no links to any.
  virtual absl::StatusOr<std::vector<std::string>> ListFolders(std::string_view directory);
  virtual absl::StatusOr<std::unique_ptr<ReadableFile>> Open(std::string_view path,
                                                             Caching caching) = 0;

  // Exclusive: of several callers with one path, one succeeds.
  virtual absl::StatusOr<std::unique_ptr<WritableFile>> Create(std::string_view path,
                                                               int64_t size) = 0;
  // Creates an empty file, exclusively and not durably.
  virtual absl::Status Mark(std::string_view path) { return Create(path, 0).status(); }

  // For writing whole windows of `window_size`. Finish makes just this writer's bytes durable.
  virtual absl::StatusOr<std::unique_ptr<WritableFile>> Reopen(const SharedFile& file,
                                                               int64_t window_size) = 0;

  // Makes the directory and any missing parents, durably. It may exist already. For a run's private
  // directories, with which every change to a run begins, it fails on a mount that cannot commit.
  virtual absl::Status MakeDirectories(std::string_view directory) = 0;
  // Makes one directory in a parent that exists, not durably.
  virtual absl::Status MakeDirectory(std::string_view directory) = 0;
  // Makes the names in a directory durable.
  virtual absl::Status SyncDirectory(std::string_view directory) = 0;

  // Takes these permission bits from a file or folder, where the store has such.
  virtual absl::Status Withhold(std::string_view /*path*/, uint32_t /*bits*/) {
    return absl::OkStatus();
  }
  // Gives a file a second name. kUnimplemented where that is not offered.
  virtual absl::Status Link(std::string_view /*from*/, std::string_view /*to*/) {
    return absl::UnimplementedError("this store has no hard links");
  }

  // Only a file system offers it. The result must not outlive the storage.
  virtual absl::StatusOr<std::unique_ptr<EnteredFolder>> Enter(std::string_view /*directory*/) {
    return absl::UnimplementedError("this store has no folders");
  }

  // The next four refuse a path that leads through a symbolic link, and act on a link at its end
  // itself.

  // Atomically moves a file or directory, never onto a file or onto a directory that has contents.
  virtual absl::Status Rename(std::string_view from, std::string_view to) = 0;
  // Atomically swaps two directories. kUnimplemented where that is not offered.
  virtual absl::Status Exchange(std::string_view a, std::string_view b) = 0;
  // Removes a file or a whole directory. It may be absent. What NFS keeps of an open file stays,
  // with the directories above it, for a later call.
  virtual absl::Status Remove(std::string_view path) = 0;
  // False if the directory is still there, as it has contents.
  virtual absl::StatusOr<bool> RemoveIfEmpty(std::string_view directory) = 0;

  virtual absl::StatusOr<std::unique_ptr<Lease>> TakeLease(std::string_view path) = 0;
  // False if the lease is absent or has expired, or if its holder is known to be dead.
  virtual absl::StatusOr<bool> IsLeased(std::string_view path) = 0;

  virtual StorageTraits traits() const { return {}; }
  // How checkpoints come and go here. It lasts as long as the program.
  virtual const CommitProtocol& commit_protocol() const = 0;
};

// Creates, writes and finishes a file, which lacks the permission bits `withheld`.
absl::Status WriteFile(Storage& storage, std::string_view path, std::string_view contents,
                       uint32_t withheld = 0);

// kDataLoss if the file is longer than `max_size`.
absl::StatusOr<std::string> ReadAll(const ReadableFile& file, int64_t max_size);

// "a/b", leaving out an empty side.
std::string JoinPath(std::string_view directory, std::string_view name);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_STORAGE_H_
