#include "rpc/shared_memory.h"

#include <cstddef>
#include <string>

#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

TEST(SharedMemoryTest, OpensOnlyToItsSecretAndOnlyWhileItExists) {
  const auto fd_server = Must(FdServer::Open());
  auto memory = Must(SharedMemory::Create(*fd_server, 8192));
  const std::string secret = memory->secret();
  const Mapping mapping = Must(MapSharedMemory(fd_server->socket_name(), secret));
  mapping.bytes().back() = std::byte{7};
  EXPECT_EQ(memory->bytes()[8191], std::byte{7});

  EXPECT_THAT(MapSharedMemory(fd_server->socket_name(), "guess"),
              Fails(absl::StatusCode::kPermissionDenied));
  EXPECT_THAT(MapSharedMemory("tiepoint-elsewhere", secret), Fails(absl::StatusCode::kNotFound));
  memory.reset();
  EXPECT_THAT(MapSharedMemory(fd_server->socket_name(), secret),
              Fails(absl::StatusCode::kPermissionDenied));
  // A latecomer finds the pages freed, and takes no fault.
  EXPECT_EQ(mapping.bytes().back(), std::byte{0});
}

}  // namespace
}  // namespace tiepoint::testing
