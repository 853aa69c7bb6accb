#include "rpc/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/random_id.h"
#include "base/status_macros.h"

namespace tiepoint {
namespace {

// Every server's name starts with this. So a secret is sent only where the server itself holds the
// name, and never to whoever has taken that name on another host.
std::string HostPrefix() { return absl::StrCat("tiepoint-", HostId(), "-"); }

// A datagram of one byte, with room for one descriptor.
struct Envelope {
  Envelope() = default;
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

absl::Status Failed(std::string_view what) {
  return absl::ErrnoToStatus(errno, absl::StrCat("cannot ", what, " shared memory"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<FdServer>> FdServer::Open() {
  std::string name = HostPrefix() + RandomId();
  SocketAddress address(name);
  Descriptor fd(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!fd.valid() || bind(fd.get(), address.get(), address.size) != 0) return Failed("offer");
  return std::unique_ptr<FdServer>(new FdServer(std::move(name), std::move(fd)));
}

FdServer::FdServer(std::string name, Descriptor socket)
    : name_(std::move(name)), socket_(std::move(socket)), thread_([this] { Serve(); }) {}

FdServer::~FdServer() {
  {
    const absl::MutexLock lock(mutex_);
    closing_ = true;
  }
  shutdown(socket_.get(), SHUT_RDWR);
  thread_.join();
}

std::string FdServer::Offer(int fd) {
  std::string secret = RandomId();
  const absl::MutexLock lock(mutex_);
  fd_by_secret_[secret] = fd;
  return secret;
}

void FdServer::Withdraw(const std::string& secret) {
  const absl::MutexLock lock(mutex_);
  fd_by_secret_.erase(secret);
}

void FdServer::Serve() {
  for (;;) {
    std::array<char, 64> secret{};
    SocketAddress sender;
    const ssize_t length =
        recvfrom(socket_.get(), secret.data(), secret.size(), 0, sender.get(), &sender.size);
    const absl::MutexLock lock(mutex_);
    if (closing_) return;
    if (length <= 0) continue;
    Envelope reply;
    reply.header.msg_name = sender.get();
    reply.header.msg_namelen = sender.size;
    const auto found = fd_by_secret_.find(std::string_view(secret.data(), length));
    if (found == fd_by_secret_.end()) {
      reply.header.msg_controllen = 0;
    } else {
      cmsghdr* rights = CMSG_FIRSTHDR(&reply.header);
      rights->cmsg_len = CMSG_LEN(sizeof(int));
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      std::memcpy(CMSG_DATA(rights), &found->second, sizeof(int));
    }
    // A rank that gets no answer sends its bytes over gRPC.
    sendmsg(socket_.get(), &reply.header, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
}

absl::StatusOr<std::unique_ptr<SharedMemory>> SharedMemory::Create(FdServer& fd_server,
                                                                   int64_t size, Pages pages) {
  Descriptor fd(memfd_create("tiepoint-windows", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid() || ftruncate(fd.get(), size) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return Failed("make");
  }
  TP_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Create(size, fd.get()));
  // The kernel makes a huge page only of a stretch that has a small one, and copies all that it
  // has.
  constexpr int64_t kHugePage = 2 << 20;
  for (int64_t at = 0; at < size; at += kHugePage) fallocate(fd.get(), 0, at, 1);
  mapping.Prefault(0, size, /*in_huge_pages=*/true);
  // Take the pages now, so that a lack of memory is an error here and not a signal in a rank.
  if (TEMP_FAILURE_RETRY(fallocate(fd.get(), 0, 0, size)) != 0) return Failed("make");
  return std::unique_ptr<SharedMemory>(
      new SharedMemory(fd_server, std::move(fd), std::move(mapping), pages));
}

SharedMemory::SharedMemory(FdServer& fd_server, Descriptor fd, Mapping mapping, Pages pages)
    : fd_server_(fd_server),
      fd_(std::move(fd)),
      mapping_(std::move(mapping)),
      pages_(pages),
      secret_(fd_server.Offer(fd_.get())) {}

SharedMemory::~SharedMemory() {
  if (pages_ == Pages::kFreedWithIt)
    fallocate(fd_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, std::ssize(bytes()));
  fd_server_.Withdraw(secret_);
}

absl::StatusOr<Mapping> MapSharedMemory(std::string_view socket_name, std::string_view secret,
                                        bool prefault) {
  if (!socket_name.starts_with(HostPrefix())) {
    return absl::NotFoundError("the shared memory is on another host");
  }
  const Descriptor fd(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const timeval patience{.tv_sec = 2};
  SocketAddress any;  // Binding just the family makes the kernel choose a name for the reply.
  SocketAddress fd_server(socket_name);
  Envelope reply;
  if (!fd.valid() ||
      setsockopt(fd.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)) != 0 ||
      setsockopt(fd.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience)) != 0 ||
      bind(fd.get(), any.get(), sizeof(sa_family_t)) != 0 ||
      connect(fd.get(), fd_server.get(), fd_server.size) != 0 ||
      send(fd.get(), secret.data(), secret.size(), MSG_NOSIGNAL) < 0 ||
      recvmsg(fd.get(), &reply.header, MSG_CMSG_CLOEXEC) < 0) {
    return Failed("ask for");
  }
  const cmsghdr* rights = CMSG_FIRSTHDR(&reply.header);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) {
    return absl::PermissionDeniedError("the shared memory is not on offer");
  }
  int received = -1;
  std::memcpy(&received, CMSG_DATA(rights), sizeof(received));
  const Descriptor memory(received);
  struct stat status{};
  if (fstat(memory.get(), &status) != 0) return Failed("examine");
  TP_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Create(status.st_size, memory.get()));
  if (prefault) mapping.Prefault(0, status.st_size, /*in_huge_pages=*/false);
  return mapping;
}

}  // namespace tiepoint
