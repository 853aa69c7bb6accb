#include "tests/mounts/private_copies.h"

#include <sys/file.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <mutex>

namespace tiepoint::mounts {
namespace {

std::mutex mutex;

// Each copy's file. Never destroyed, since files are still closed while a process exits.
std::map<int, int>& Files() {
  static auto* const files = new std::map<int, int>;
  return *files;
}

}  // namespace

int OpenCopy(int file) {
  const int copy = memfd_create("private copy", MFD_CLOEXEC);
  if (ftruncate(copy, lseek(file, 0, SEEK_END)) != 0) std::abort();
  const std::scoped_lock lock(mutex);
  Files()[copy] = file;
  return copy;
}

void UploadIfCopy(int fd) {
  std::unique_lock lock(mutex);
  const auto entry = Files().extract(fd);
  lock.unlock();
  if (entry.empty()) return;
  const int file = entry.mapped();
  // Uploads of one file take turns.
  flock(file, LOCK_EX);
  lseek(file, 0, SEEK_SET);
  off_t offset = 0;
  ssize_t sent = 1;
  while (sent > 0) sent = sendfile(file, fd, &offset, 1 << 30);
  if (sent < 0) std::abort();
  close(file);
}

}  // namespace tiepoint::mounts
