#ifndef TIEPOINT_BASE_POSIX_H_
#define TIEPOINT_BASE_POSIX_H_

#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace tiepoint {

// A storage error such as "cannot write '/a/b': No space left on device".
absl::Status StorageError(int error_number, std::string_view verb, std::string_view path);

// This process's, which it reads without changing it.
uint32_t Umask();

// Tells the running kernel from any other, on this host or another.
std::string BootId();

// Equal for processes under one kernel and in one network namespace.
const std::string& HostId();

// The address of an abstract Unix socket, which has no file and goes with its last descriptor.
struct SocketAddress {
  SocketAddress() = default;
  explicit SocketAddress(std::string_view abstract_name);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX};
  socklen_t size = sizeof(address);
};

// Owns a file descriptor, or none.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() { Close(); }

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  // Hands it over to the caller.
  int Release() { return std::exchange(fd_, -1); }
  // False, with errno set, if the kernel reports a delayed write error.
  bool Close();

 private:
  int fd_;
};

// Owns page-aligned memory. It is in huge pages where the kernel gives them, which makes first
// touches and direct I/O cheaper, and a forked child does not inherit it.
class Mapping {
 public:
  // Of `size` > 0 bytes: zeroed private memory, or with `fd`, the start of that file, shared.
  static absl::StatusOr<Mapping> Create(int64_t size, int fd = -1);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::span<std::byte> bytes() const { return bytes_; }
  // Spares a fault for each page of these bytes of shared memory. Old kernels leave it undone.
  void Prefault(int64_t offset, int64_t size, bool in_huge_pages) const;

 private:
  std::span<std::byte> bytes_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_BASE_POSIX_H_
