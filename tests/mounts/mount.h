// A preloaded library that gives a local folder the quirks of a network mount. Each process is a
// host of its own.
//
// MOUNT_DOUBLE_ROOT is the folder, without links in its path. A quirk is on for as long as the
// folder MOUNT_DOUBLE_SWITCHES holds a file of its name.

#ifndef TIEPOINT_TESTS_MOUNTS_MOUNT_H_
#define TIEPOINT_TESTS_MOUNTS_MOUNT_H_

#include <dlfcn.h>

#include <cerrno>
#include <string>

namespace tiepoint::mounts {

// As NFS: a name that was missing stays so until its folder is read, or this host tries to make it.
inline constexpr const char* kCachedAbsence = "cached-absence";
// As blobfuse2: writes go to a private copy, which replaces the whole file when it is closed.
inline constexpr const char* kWholeFiles = "whole-files";
// As gcsfuse on a flat bucket: a folder that has contents cannot be renamed.
inline constexpr const char* kFixedFolders = "fixed-folders";
// As NFS: renameat2 takes no flags.
inline constexpr const char* kNoRenameFlags = "no-rename-flags";
// Another device number, and locks that no other mount sees.
inline constexpr const char* kSecondMount = "second-mount";
// As nss_slurm: getaddrinfo, and nothing else, knows "node.invalid" as 127.0.0.1.
inline constexpr const char* kPrivateName = "private-name";

// These keep errno.
bool IsOn(const char* quirk);
// The full path of an open file, or of `path` from `directory`. It is empty outside the mount.
std::string Locate(int fd);
std::string Locate(int directory, const char* path);

// The system's fstatat, without quirks.
int RealStat(int directory, const char* path, void* status, int flags);

// The C library's function of this name.
template <typename Function>
Function* Real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

inline int Fail(int error) {
  errno = error;
  return -1;
}

}  // namespace tiepoint::mounts

#endif  // TIEPOINT_TESTS_MOUNTS_MOUNT_H_
