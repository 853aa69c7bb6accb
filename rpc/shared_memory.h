#ifndef TIEPOINT_RPC_SHARED_MEMORY_H_
#define TIEPOINT_RPC_SHARED_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/posix.h"

namespace tiepoint {

// Shared memory has no name in any file system, so none can be left behind or opened by a stranger.
// A process on the same host gets its descriptor from a FdServer, in return for a secret that it
// was told over gRPC.

// An abstract Unix socket, with a thread that answers on it. Threads may share it.
class FdServer {
 public:
  static absl::StatusOr<std::unique_ptr<FdServer>> Open();
  ~FdServer();

  const std::string& socket_name() const { return name_; }
  // Returns the secret for a descriptor, which must stay open until it is withdrawn.
  std::string Offer(int fd);
  void Withdraw(const std::string& secret);

 private:
  FdServer(std::string name, Descriptor socket);
  void Serve();

  const std::string name_;
  const Descriptor socket_;
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, int> fd_by_secret_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

// Memory that is on offer at an FdServer for as long as it exists. Its size is sealed, so that no
// process that maps it can make another fault.
class SharedMemory {
 public:
  // Whether the pages turn to zeros when this is destroyed, for other processes that still map
  // them.
  enum class Pages { kFreedWithIt, kKeptWhileMapped };

  // The server must outlive it.
  static absl::StatusOr<std::unique_ptr<SharedMemory>> Create(FdServer& fd_server, int64_t size,
                                                              Pages pages = Pages::kFreedWithIt);
  ~SharedMemory();

  std::span<std::byte> bytes() const { return mapping_.bytes(); }
  const std::string& socket_name() const { return fd_server_.socket_name(); }
  const std::string& secret() const { return secret_; }

 private:
  SharedMemory(FdServer& fd_server, Descriptor fd, Mapping mapping, Pages pages);

  FdServer& fd_server_;
  const Descriptor fd_;
  const Mapping mapping_;
  const Pages pages_;
  const std::string secret_;
};

// Maps the memory that an FdServer offers. It fails at once if the server is on another host or in
// another network namespace. Without `prefault`, pages are mapped as they are touched.
absl::StatusOr<Mapping> MapSharedMemory(std::string_view socket_name, std::string_view secret,
                                        bool prefault = true);

}  // namespace tiepoint

#endif  // TIEPOINT_RPC_SHARED_MEMORY_H_
