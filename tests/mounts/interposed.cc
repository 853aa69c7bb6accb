// The C library's functions that we, libstdc++ and Python reach files and hosts by.
// <sys/stat.h> is left out, since it may define some of them inline. <fcntl.h> has the structure.

#include <dirent.h>
#include <fcntl.h>
#include <netdb.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <string>
#include <string_view>

#include "tests/mounts/absences.h"
#include "tests/mounts/mount.h"
#include "tests/mounts/private_copies.h"

namespace tiepoint::mounts {
namespace {

int Open(int directory, const char* path, int flags, va_list rest) {
  const bool creates = (flags & O_CREAT) != 0;
  const mode_t mode = creates || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
  const std::string place = Locate(directory, path);
  if (creates) NoteMaking(place);
  if (SeemsAbsent(place)) return Fail(ENOENT);
  const int fd = Real<decltype(openat)>("openat")(directory, path, flags, mode);
  if (fd < 0) NoteFailure(place);
  const bool writes = fd >= 0 && !place.empty() && (flags & O_ACCMODE) != O_RDONLY;
  return writes && IsOn(kWholeFiles) ? OpenCopy(fd) : fd;
}

int Stat(int directory, const char* path, struct stat* status, int flags) {
  const std::string place = Locate(directory, path);
  if (SeemsAbsent(place)) return Fail(ENOENT);
  const int result = RealStat(directory, path, status, flags);
  if (result != 0) NoteFailure(place);
  if (result == 0 && !place.empty() && IsOn(kSecondMount)) ++status->st_dev;
  return result;
}

int MakeFolder(int directory, const char* path, mode_t mode) {
  const std::string place = Locate(directory, path);
  NoteMaking(place);
  return SeemsAbsent(place) ? Fail(ENOENT)
                            : Real<int(int, const char*, mode_t)>("mkdirat")(directory, path, mode);
}

bool HasContents(const std::string& path) {
  DIR* folder = Real<decltype(opendir)>("opendir")(path.c_str());
  if (folder == nullptr) return false;
  int entries = 0;
  while (Real<decltype(readdir)>("readdir")(folder) != nullptr) ++entries;
  closedir(folder);
  return entries > 2;
}

int Rename(int from_directory, const char* from, int to_directory, const char* to, unsigned flags) {
  const std::string source = Locate(from_directory, from);
  const std::string target = Locate(to_directory, to);
  if (!source.empty() && flags != 0 && IsOn(kNoRenameFlags)) return Fail(EINVAL);
  if (!source.empty() && IsOn(kFixedFolders) && HasContents(source)) return Fail(EOPNOTSUPP);
  NoteMaking(target);
  if (SeemsAbsent(source) || SeemsAbsent(target)) return Fail(ENOENT);
  return static_cast<int>(syscall(SYS_renameat2, from_directory, from, to_directory, to, flags));
}

}  // namespace

// Each has its symbol's name as a label, since headers declare these names in ways that differ
// between versions of glibc. On 64-bit systems, a name that ends in 64 is the same function.
#define TP_INTERPOSE(symbol, result, parameters)          \
  result Interposed_##symbol parameters __asm__(#symbol); \
  result Interposed_##symbol parameters
#define TP_INTERPOSE_WITH_64(symbol, result, parameters)                                         \
  result Interposed64_##symbol parameters __asm__(#symbol "64") __attribute__((alias(#symbol))); \
  TP_INTERPOSE(symbol, result, parameters)

TP_INTERPOSE_WITH_64(open, int, (const char* path, int flags, ...)) {
  va_list rest;
  va_start(rest, flags);
  const int fd = Open(AT_FDCWD, path, flags, rest);
  va_end(rest);
  return fd;
}

TP_INTERPOSE_WITH_64(openat, int, (int directory, const char* path, int flags, ...)) {
  va_list rest;
  va_start(rest, flags);
  const int fd = Open(directory, path, flags, rest);
  va_end(rest);
  return fd;
}

TP_INTERPOSE(close, int, (int fd)) {
  UploadIfCopy(fd);
  return Real<decltype(close)>("close")(fd);
}

// Programs that were built against glibc 2.33 or later call these four.
TP_INTERPOSE_WITH_64(stat, int, (const char* path, struct stat* status)) {
  return Stat(AT_FDCWD, path, status, 0);
}
TP_INTERPOSE_WITH_64(lstat, int, (const char* path, struct stat* status)) {
  return Stat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
TP_INTERPOSE_WITH_64(fstat, int, (int fd, struct stat* status)) {
  return Stat(fd, "", status, AT_EMPTY_PATH);
}
TP_INTERPOSE_WITH_64(fstatat, int, (int fd, const char* path, struct stat* status, int flags)) {
  return Stat(fd, path, status, flags);
}

// And the others call these.
TP_INTERPOSE_WITH_64(__xstat, int, (int, const char* path, struct stat* status)) {
  return Stat(AT_FDCWD, path, status, 0);
}
TP_INTERPOSE_WITH_64(__lxstat, int, (int, const char* path, struct stat* status)) {
  return Stat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
TP_INTERPOSE_WITH_64(__fxstat, int, (int, int fd, struct stat* status)) {
  return Stat(fd, "", status, AT_EMPTY_PATH);
}
TP_INTERPOSE_WITH_64(__fxstatat, int,
                     (int, int fd, const char* path, struct stat* status, int flags)) {
  return Stat(fd, path, status, flags);
}

TP_INTERPOSE(opendir, DIR*, (const char* path)) {
  const int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  return fd < 0 ? nullptr : fdopendir(fd);
}

TP_INTERPOSE_WITH_64(readdir, dirent*, (DIR * folder)) {
  if (IsOn(kCachedAbsence)) NoteListing(Locate(dirfd(folder)));
  return Real<decltype(readdir)>("readdir")(folder);
}

TP_INTERPOSE(mkdir, int, (const char* path, mode_t mode)) {
  return MakeFolder(AT_FDCWD, path, mode);
}
TP_INTERPOSE(mkdirat, int, (int directory, const char* path, mode_t mode)) {
  return MakeFolder(directory, path, mode);
}

TP_INTERPOSE(rename, int, (const char* from, const char* to)) {
  return Rename(AT_FDCWD, from, AT_FDCWD, to, 0);
}
TP_INTERPOSE(renameat, int, (int source, const char* from, int target, const char* to)) {
  return Rename(source, from, target, to, 0);
}
TP_INTERPOSE(renameat2, int,
             (int source, const char* from, int target, const char* to, unsigned flags)) {
  return Rename(source, from, target, to, flags);
}

TP_INTERPOSE(flock, int, (int fd, int operation)) {
  if (IsOn(kSecondMount) && !Locate(fd).empty()) return 0;
  return Real<int(int, int)>("flock")(fd, operation);
}

TP_INTERPOSE(getaddrinfo, int,
             (const char* host, const char* port, const addrinfo* hints, addrinfo** found)) {
  if (host != nullptr && std::string_view(host) == "node.invalid" && IsOn(kPrivateName))
    host = "127.0.0.1";
  return Real<decltype(getaddrinfo)>("getaddrinfo")(host, port, hints, found);
}

}  // namespace tiepoint::mounts
