#include "store/folder/folder_listing.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/posix.h"
#include "base/status_macros.h"

namespace tiepoint {
namespace {

struct CloseDirectory {
  void operator()(DIR* directory) const { closedir(directory); }
};
using OpenDirectory = std::unique_ptr<DIR, CloseDirectory>;

std::string VersionOf(const dirent& folder, const struct stat& file, absl::Time now) {
  // A file's times move in steps, of a second on Lustre. A second change within the step of the
  // first would not show.
  const absl::Duration step = file.st_ctim.tv_nsec == 0 ? absl::Seconds(2) : absl::Milliseconds(20);
  if (!S_ISREG(file.st_mode) ||
      absl::AbsDuration(now - absl::TimeFromTimespec(file.st_ctim)) < step)
    return "";
  const std::array<int64_t, 7> facts = {static_cast<int64_t>(folder.d_ino),
                                        static_cast<int64_t>(file.st_ino),
                                        file.st_size,
                                        file.st_mtim.tv_sec,
                                        file.st_mtim.tv_nsec,
                                        file.st_ctim.tv_sec,
                                        file.st_ctim.tv_nsec};
  return {reinterpret_cast<const char*>(facts.data()), sizeof(facts)};
}

}  // namespace

absl::Status ForEachEntry(const RootedPath& directory,
                          absl::FunctionRef<void(int, const dirent&)> visit) {
  Descriptor fd = directory.Open(O_RDONLY | O_DIRECTORY);
  if (!fd.valid()) return errno == ENOENT ? absl::OkStatus() : directory.Failed("list");
  const OpenDirectory entries(fdopendir(fd.get()));
  if (entries == nullptr) return directory.Failed("list");
  const int number = fd.Release();
  for (;;) {
    errno = 0;
    const dirent* entry = readdir(entries.get());
    if (entry == nullptr) break;
    if (const std::string_view name = entry->d_name; name != "." && name != "..")
      visit(number, *entry);
  }
  // ENOENT and ESTALE: the directory has just been removed, on this host or another.
  if (errno == 0 || errno == ENOENT || errno == ESTALE) return absl::OkStatus();
  return directory.Failed("list");
}

absl::StatusOr<std::vector<Subfolder>> SurveyFolder(const RootedPath& directory,
                                                    std::string_view file) {
  const absl::Time now = absl::Now();
  std::vector<Subfolder> subfolders;
  std::string path;
  TP_RETURN_IF_ERROR(ForEachEntry(directory, [&](int fd, const dirent& entry) {
    if (entry.d_type == DT_REG) return;
    Subfolder& subfolder = subfolders.emplace_back(entry.d_name);
    if (entry.d_type == DT_LNK) return;
    path.assign(subfolder.name).append("/").append(file);
    struct stat status{};
    if (fstatat(fd, path.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0)
      subfolder.version = VersionOf(entry, status, now);
  }));
  return subfolders;
}

}  // namespace tiepoint
