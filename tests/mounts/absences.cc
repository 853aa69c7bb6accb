#include "tests/mounts/absences.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <set>
#include <string>

#include "tests/mounts/mount.h"

namespace tiepoint::mounts {
namespace {

std::mutex mutex;

// Never destroyed, since files are still used while a process exits.
std::set<std::string>& Absent() {
  static auto* const absent = new std::set<std::string>;
  return *absent;
}

bool IsWithin(const std::string& path, const std::string& folder) {
  return (path + "/").starts_with(folder + "/");
}

std::string Parent(const std::string& path) { return path.substr(0, path.rfind('/')); }

}  // namespace

bool SeemsAbsent(const std::string& path) {
  const std::scoped_lock lock(mutex);
  return std::ranges::any_of(Absent(), [&](const auto& name) { return IsWithin(path, name); });
}

void NoteFailure(const std::string& path) {
  if (errno != ENOENT || path.empty() || !IsOn(kCachedAbsence)) return;
  const std::scoped_lock lock(mutex);
  std::string missing;
  struct stat status{};
  for (std::string name = path;
       !name.empty() && RealStat(AT_FDCWD, name.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0;
       name = Parent(name)) {
    missing = name;
  }
  if (!missing.empty()) Absent().insert(missing);
  errno = ENOENT;
}

void NoteMaking(const std::string& path) {
  if (path.empty()) return;
  const std::scoped_lock lock(mutex);
  std::erase_if(Absent(), [&](const std::string& name) { return IsWithin(name, path); });
}

void NoteListing(const std::string& folder) {
  const std::scoped_lock lock(mutex);
  std::erase_if(Absent(), [&](const std::string& name) { return Parent(name) == folder; });
}

}  // namespace tiepoint::mounts
