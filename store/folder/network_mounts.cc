#include "store/folder/network_mounts.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <istream>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/posix.h"
#include "store/names.h"
#include "store/storage.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;

struct UnfitMount {
  std::string_view program;
  std::string_view fault;
};

constexpr std::string_view kMovesOneByOne = "moves the files of a folder one by one";

// gcsfuse and blobfuse2 are missing on purpose: they upload a file when it is closed, and rename a
// folder atomically in a bucket with a hierarchical namespace.
constexpr std::array<UnfitMount, 5> kUnfitMounts = {{
    {"rclone", "may upload a file long after it has been synced"},
    {"s3fs", kMovesOneByOne},
    {"goofys", kMovesOneByOne},
    {"geesefs", kMovesOneByOne},
    {"mountpoint-s3", "cannot rename a folder"},
}};

// Fetches the attributes of `path`, even on a mount with nocto. Returns its mode, or 0 if it is
// absent.
mode_t Fetch(const fs::path& path) {
  struct statx fetched{};
  if (statx(AT_FDCWD, path.c_str(), AT_STATX_FORCE_SYNC | AT_SYMLINK_NOFOLLOW,
            STATX_TYPE | STATX_CTIME, &fetched) == 0) {
    return fetched.stx_mode;
  }
  if (errno != EINVAL && errno != ENOSYS && errno != EPERM) return 0;
  // An old kernel or a sandbox has no statx. Opening a folder fetches its attributes too.
  const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 ? status.st_mode : 0;
}

// For a path that never comes to mean something else, so that only its absence can be out of date.
mode_t FetchLasting(const fs::path& path) {
  const mode_t mode = Fetch(path);
  if (mode != 0 || !path.has_relative_path()) return mode;
  return FetchLasting(path.parent_path()) == 0 ? 0 : Fetch(path);
}

// How many of a path's first names FetchLasting will do for. A run's private folders last, and
// their subfolders are named by ids that are never used again, except for what an overwrite has
// moved aside.
size_t CountLasting(const std::vector<std::string_view>& names) {
  const size_t top = std::ranges::find(names, kPrivateFolder) - names.begin();
  if (top + 2 > names.size()) return 0;
  const bool is_by_id =
      top + 3 < names.size() && JoinPath(kPrivateFolder, names[top + 1]) != kReplacedFolder;
  return is_by_id ? names.size() : top + 2;
}

// What serves the FUSE mount `device`, or else the mount's type. Empty if it is not listed.
std::string ProgramOf(dev_t device, std::istream& mounts) {
  const std::string number = absl::StrCat(major(device), ":", minor(device));
  // ID PARENT DEVICE ROOT PLACE OPTIONS [TAG...] - TYPE SOURCE OPTIONS
  for (std::string line; std::getline(mounts, line);) {
    const std::vector<std::string_view> words = absl::StrSplit(line, ' ');
    if (words.size() < 10 || words[2] != number) continue;
    const auto kind = std::ranges::find(words, "-") - words.begin() + 1;
    if (kind + 1 >= std::ssize(words)) continue;
    // A program that gives no subtype names itself as the source.
    return std::string(words[kind] == "fuse" ? words[kind + 1]
                                             : absl::StripPrefix(words[kind], "fuse."));
  }
  return "";
}

}  // namespace

void Revalidate(const std::string& root, std::string_view path, Links links) {
  const std::vector<std::string_view> names = absl::StrSplit(path, '/', absl::SkipEmpty());
  auto next = names.begin() + static_cast<ptrdiff_t>(CountLasting(names));
  fs::path place = root;
  for (auto name = names.begin(); name != next; ++name) place /= *name;
  for (mode_t mode = FetchLasting(place);; mode = Fetch(place /= *next++)) {
    if (S_ISLNK(mode) && links == Links::kFollow) {
      std::error_code ignored;
      const fs::path target = place.parent_path() / fs::read_symlink(place, ignored);
      Revalidate("/", fs::weakly_canonical(target, ignored).native(), Links::kRefuse);
    } else if (!S_ISDIR(mode)) {
      return;
    }
    if (next == names.end()) return;
  }
}

CoherentMount::CoherentMount(std::string root) : root_(std::move(root)) {
  const dev_t device = DeviceOf(root_);
  // A disk has a major number.
  if (major(device) != 0) return;
  std::ifstream mounts("/proc/self/mountinfo");
  if (ProgramOf(device, mounts) == "ceph-fuse" &&
      DeviceOf(JoinPath(root_, kPrivateFolder)) == device) {
    device_ = device;
  }
}

bool CoherentMount::Holds(std::string_view path, bool follows) const {
  if (!device_) return false;
  const std::string_view first = path.substr(0, path.find('/'));
  if (path.empty() || (first == path && !follows)) return true;
  // What an overwrite has moved aside may be a link, which readers follow.
  const bool is_aside =
      path.starts_with(kReplacedFolder) && std::ranges::count(path, '/') > (follows ? 1 : 2);
  if (first == kPrivateFolder && !is_aside) return true;
  struct stat status{};
  return lstat(JoinPath(root_, path).c_str(), &status) == 0 && status.st_dev == *device_ &&
         !S_ISLNK(status.st_mode);
}

dev_t DeviceOf(const std::string& path) {
  struct stat status{};
  for (fs::path part = path; stat(part.c_str(), &status) != 0 && part.has_relative_path();)
    part = part.parent_path();
  return status.st_dev;
}

absl::Status CheckMount(dev_t device, std::istream& mounts) {
  const std::string program = ProgramOf(device, mounts);
  const auto* unfit = std::ranges::find(kUnfitMounts, program, &UnfitMount::program);
  if (unfit == kUnfitMounts.end()) return absl::OkStatus();
  return WithKind(
      absl::FailedPreconditionError(absl::StrCat(
          "it is on a mount of ", program, ", which ", unfit->fault,
          ", so a commit there might not outlast a crash; give s3://BUCKET/PREFIX as the target, "
          "or a folder on a real file system")),
      ErrorKind::kStorage);
}

}  // namespace tiepoint
