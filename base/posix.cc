#include "base/posix.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <string>
#include <string_view>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {

absl::Status StorageError(int error_number, std::string_view verb, std::string_view path) {
  return WithKind(
      absl::ErrnoToStatus(error_number, absl::StrCat("cannot ", verb, " ", Quote(path))),
      ErrorKind::kStorage);
}

uint32_t Umask() {
  std::ifstream status("/proc/self/status");
  uint32_t mask = 0;
  for (std::string word; status >> word && word != "Umask:";) {
  }
  status >> std::oct >> mask;
  return mask;
}

std::string BootId() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

const std::string& HostId() {
  static const absl::NoDestructor<std::string> id([] {
    struct stat network{};
    stat("/proc/self/ns/net", &network);
    return absl::StrCat(BootId(), "-", network.st_ino);
  }());
  return *id;
}

SocketAddress::SocketAddress(std::string_view abstract_name) {
  const size_t copied = abstract_name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  size = offsetof(sockaddr_un, sun_path) + 1 + copied;
}

bool Descriptor::Close() { return fd_ < 0 || close(std::exchange(fd_, -1)) == 0; }

absl::StatusOr<Mapping> Mapping::Create(int64_t size, int fd) {
  constexpr size_t kHugePage = 2 << 20;
  // Reserve more than needed, to place the memory on a huge page's boundary.
  const size_t reserved = size + kHugePage;
  void* room = mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED)
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot map ", size, " bytes"));
  auto* first = static_cast<std::byte*>(room);
  const size_t lead = -reinterpret_cast<uintptr_t>(room) % kHugePage;
  const int flags = MAP_FIXED | (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
  if (mmap(first + lead, size, PROT_READ | PROT_WRITE, flags, fd, 0) == MAP_FAILED) {
    const int error = errno;
    munmap(room, reserved);
    return absl::ErrnoToStatus(error, absl::StrCat("cannot map ", size, " bytes"));
  }
  const size_t page = getpagesize();
  const size_t used = lead + ((size + page - 1) / page * page);
  if (lead > 0) munmap(first, lead);
  munmap(first + used, reserved - used);

  Mapping mapping;
  mapping.bytes_ = {first + lead, static_cast<size_t>(size)};
  // Both are hints.
  madvise(first + lead, size, MADV_HUGEPAGE);
  madvise(first + lead, size, MADV_DONTFORK);
  return mapping;
}

void Mapping::Prefault(int64_t offset, int64_t size, bool in_huge_pages) const {
  // MADV_COLLAPSE, from Linux 6.1, gives shared memory huge pages where a hint would be ignored.
  // MADV_POPULATE_WRITE is from Linux 5.14. The headers of glibc 2.28 have neither.
  constexpr int kCollapse = 25;
  constexpr int kPopulateWrite = 23;
  if (in_huge_pages) madvise(&bytes_[offset], size, kCollapse);
  madvise(&bytes_[offset], size, kPopulateWrite);
}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

}  // namespace tiepoint
