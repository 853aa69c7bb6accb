#include "server/peer_user.h"

#include <arpa/inet.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdint>
#include <fstream>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/posix.h"
#include "base/status_macros.h"

namespace tiepoint {
namespace {

// Without brackets, and an IPv4 address that is mapped into IPv6 as itself.
std::string BareHost(std::string_view host) {
  if (absl::ConsumePrefix(&host, "[")) host.remove_suffix(1);
  return std::string(absl::StripPrefix(host, "::ffff:"));
}

// Names the one socket that connects `client` to `server`. See sock_diag(7).
absl::StatusOr<inet_diag_req_v2> QueryFor(const Address& client, const Address& server) {
  const std::string from = BareHost(client.host);
  const bool is_v6 = from.find(':') != std::string::npos;
  std::string to = BareHost(server.host);
  if (to == "localhost") to = is_v6 ? "::1" : "127.0.0.1";
  inet_diag_req_v2 query{.sdiag_family = static_cast<uint8_t>(is_v6 ? AF_INET6 : AF_INET),
                         .sdiag_protocol = IPPROTO_TCP,
                         .idiag_states = 1 << TCP_ESTABLISHED,
                         .id = {.idiag_sport = htons(client.port),
                                .idiag_dport = htons(server.port),
                                .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}};
  if (inet_pton(query.sdiag_family, from.c_str(), query.id.idiag_src) != 1 ||
      inet_pton(query.sdiag_family, to.c_str(), query.id.idiag_dst) != 1) {
    return absl::InvalidArgumentError("its address is not of the server's kind");
  }
  return query;
}

absl::StatusOr<inet_diag_msg> AskKernel(const inet_diag_req_v2& query) {
  constexpr std::string_view kFailure = "the kernel's sock_diag does not show its socket";
  const struct {
    nlmsghdr header;
    inet_diag_req_v2 query;
  } request{{.nlmsg_len = sizeof(request),
             .nlmsg_type = SOCK_DIAG_BY_FAMILY,
             .nlmsg_flags = NLM_F_REQUEST},
            query};
  // The attributes that follow are cut off.
  struct {
    nlmsghdr header;
    union {
      inet_diag_msg found;
      nlmsgerr failure;
    };
  } reply{};
  // Once connected, it hears only the kernel, which has answered by the time that send returns.
  const Descriptor fd(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  const sockaddr_nl kernel{.nl_family = AF_NETLINK};
  if (!fd.valid() ||
      connect(fd.get(), reinterpret_cast<const sockaddr*>(&kernel), sizeof(kernel)) != 0 ||
      send(fd.get(), &request, sizeof(request), 0) < 0 ||
      recv(fd.get(), &reply, sizeof(reply), MSG_DONTWAIT) < 0) {
    return absl::ErrnoToStatus(errno, kFailure);
  }
  if (reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY) return reply.found;
  return absl::ErrnoToStatus(reply.failure.error < 0 ? -reply.failure.error : EPROTO, kFailure);
}

// The kernel gives one id, usually nobody's, for all users whom our user namespace does not map.
bool StandsForManyUsers(uid_t user) {
  static const uid_t overflow = [] {
    uid_t id = 0;
    return std::ifstream("/proc/sys/kernel/overflowuid") >> id ? id : 65534;
  }();
  if (user != overflow) return false;
  std::ifstream map("/proc/self/uid_map");
  uint64_t mapped = 0;
  for (uint64_t inside = 0, outside = 0, count = 0; map >> inside >> outside >> count;) {
    mapped += count;
  }
  return mapped < UINT32_MAX;
}

}  // namespace

absl::StatusOr<uid_t> UserOfPeer(std::string_view peer, const Address& server) {
  peer.remove_prefix(peer.find(':') + 1);
  TP_ASSIGN_OR_RETURN(const Address client,
                      Address::Parse(absl::StrReplaceAll(peer, {{"%5B", "["}, {"%5D", "]"}})));
  TP_ASSIGN_OR_RETURN(const inet_diag_req_v2 query, QueryFor(client, server));
  TP_ASSIGN_OR_RETURN(const inet_diag_msg found, AskKernel(query));
  // A query for one socket ignores the states that it asks for. So this may be a closed socket,
  // which has no inode and reads as root's, or a listener that has the client's port.
  if (found.idiag_state != TCP_ESTABLISHED || found.idiag_inode == 0) {
    return absl::NotFoundError("its socket is closed");
  }
  if (StandsForManyUsers(found.idiag_uid)) {
    return absl::NotFoundError("the server's user namespace does not tell it from other users");
  }
  return found.idiag_uid;
}

}  // namespace tiepoint
