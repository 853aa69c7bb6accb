#include "server/peer_user.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <string>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/posix.h"
#include "gtest/gtest.h"

namespace tiepoint {
namespace {

// A TCP socket after `operation`, which is bind or connect. It is invalid if that fails.
Descriptor Socket(decltype(connect) operation, const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  CHECK_EQ(getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found), 0);
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> address(found, freeaddrinfo);
  Descriptor fd(socket(address->ai_family, SOCK_STREAM, 0));
  if (operation(fd.get(), address->ai_addr, address->ai_addrlen) != 0) return Descriptor();
  return fd;
}

Address AddressOf(const Descriptor& fd) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  CHECK_EQ(getsockname(fd.get(), address, &size), 0);
  CHECK_EQ(getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                       NI_NUMERICHOST | NI_NUMERICSERV),
           0);
  return {Address::HostOf(host.data()), std::stoi(port.data())};
}

std::string AsPeer(const Descriptor& fd) {
  const std::string address = AddressOf(fd).ToString();
  return absl::StrCat(address.starts_with('[') ? "ipv6:" : "ipv4:",
                      absl::StrReplaceAll(address, {{"[", "%5B"}, {"]", "%5D"}}));
}

Descriptor Listener(const std::string& host) {
  Descriptor fd = Socket(bind, host, 0);
  CHECK_EQ(listen(fd.get(), 1), 0);
  return fd;
}

TEST(UserOfPeerTest, FindsTheOwnerForEveryKindOfLoopbackAddress) {
  const bool has_ipv6 = Socket(bind, "::1", 0).valid();
  struct Case {
    std::string bound, named, dialled;
  };
  for (const Case& one : {Case{"127.0.0.1", "127.0.0.1", "127.0.0.1"},
                          {"127.0.0.9", "127.0.0.9", "127.0.0.9"},
                          {"127.0.0.1", "localhost", "127.0.0.1"},
                          {"127.0.0.1", "127.0.0.1", "::ffff:127.0.0.1"},
                          {"::1", "[::1]", "::1"},
                          {"::1", "localhost", "::1"}}) {
    if (!has_ipv6 && one.dialled.starts_with(':')) continue;
    const Descriptor listener = Listener(one.bound);
    const int port = AddressOf(listener).port;
    const Descriptor client = Socket(connect, one.dialled, port);
    EXPECT_EQ(UserOfPeer(AsPeer(client), {one.named, port}), absl::StatusOr<uid_t>(geteuid()))
        << one.dialled << " to " << one.named;
  }
}

TEST(UserOfPeerTest, AClosedSocketIsNotTakenForRoots) {
  const Descriptor listener = Listener("127.0.0.1");
  const Address server = AddressOf(listener);
  const std::string peer = AsPeer(Socket(connect, server.host, server.port));
  EXPECT_EQ(UserOfPeer(peer, server).status(), absl::NotFoundError("its socket is closed"));
}

TEST(UserOfPeerTest, AListenerOnTheClientsPortDoesNotSpeakForIt) {
  const Descriptor listener = Listener("127.0.0.1");
  const Descriptor other = Listener("127.0.0.1");
  EXPECT_FALSE(UserOfPeer(AsPeer(other), AddressOf(listener)).ok());
}

TEST(UserOfPeerTest, AConnectionToAnotherServerOrNoneAtAllHasNoUser) {
  const Descriptor listener = Listener("127.0.0.1");
  const Address server = AddressOf(listener);
  const Descriptor client = Socket(connect, server.host, server.port);
  EXPECT_FALSE(UserOfPeer(AsPeer(client), {"127.0.0.2", server.port}).ok());
  for (const char* peer : {"", "unknown", "unix:/socket", "ipv4:host:1", "ipv6:%5B::1%5D:1"}) {
    EXPECT_FALSE(UserOfPeer(peer, server).ok()) << peer;
  }
}

}  // namespace
}  // namespace tiepoint
