#include "tests/mounts/mount.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdlib>
#include <string>
#include <string_view>

namespace tiepoint::mounts {
namespace {

constexpr std::string_view kDescriptors = "/proc/self/fd/";

std::string Target(const std::string& link) {
  const int error = errno;
  std::string target(PATH_MAX, '\0');
  const ssize_t size = readlink(link.c_str(), target.data(), target.size());
  target.resize(size < 0 ? 0 : size);
  errno = error;
  return target;
}

std::string PathOf(int fd) {
  return Target(fd == AT_FDCWD ? "/proc/self/cwd" : std::string(kDescriptors) + std::to_string(fd));
}

std::string IfInside(std::string path) {
  const char* root = std::getenv("MOUNT_DOUBLE_ROOT");
  while (path.ends_with('/')) path.pop_back();
  if (root == nullptr || !(path + "/").starts_with(std::string(root) + "/")) path.clear();
  return path;
}

}  // namespace

bool IsOn(const char* quirk) {
  const char* switches = std::getenv("MOUNT_DOUBLE_SWITCHES");
  const int error = errno;
  const bool on =
      switches != nullptr && access((std::string(switches) + "/" + quirk).c_str(), F_OK) == 0;
  errno = error;
  return on;
}

std::string Locate(int fd) { return IfInside(PathOf(fd)); }

std::string Locate(int directory, const char* path) {
  const std::string text = path;
  if (!text.starts_with('/')) return IfInside(PathOf(directory) + "/" + text);
  const size_t slash = text.find('/', kDescriptors.size());
  if (!text.starts_with(kDescriptors) || slash == std::string::npos) return IfInside(text);
  return IfInside(Target(text.substr(0, slash)) + text.substr(slash));
}

int RealStat(int directory, const char* path, void* status, int flags) {
  // The function's name depends on the version of glibc.
  return static_cast<int>(syscall(SYS_newfstatat, directory, path, status, flags));
}

}  // namespace tiepoint::mounts
