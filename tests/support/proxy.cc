#include "tests/support/proxy.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <list>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace tiepoint::testing {
namespace {

Descriptor Socket() { return Descriptor(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)); }

struct Loopback {
  explicit Loopback(int port)
      : address{
            .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}} {}
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&address); }

  sockaddr_in address;
  socklen_t size = sizeof(address);
};

// End 0 is the client's.
struct Pair {
  std::array<Descriptor, 2> ends;
  std::array<std::string, 2> unsent;  // for each end

  // Moves what it can from one end to the other. False if the connection has ended.
  bool Pump(int from, bool drop) {
    std::string& bytes = unsent[1 - from];
    if (bytes.empty()) {
      std::array<char, 64 << 10> buffer;
      const ssize_t got = recv(ends[from].get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
      if (got <= 0) return got < 0 && errno == EAGAIN;
      if (drop) return true;
      bytes.assign(buffer.data(), got);
    }
    const ssize_t sent =
        send(ends[1 - from].get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent > 0) bytes.erase(0, sent);
    return sent > 0 || errno == EAGAIN;
  }
};

}  // namespace

Proxy::Proxy(int upstream_port)
    : upstream_port_(upstream_port),
      listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  Loopback own(0);
  CHECK(bind(listener_.get(), own.get(), own.size) == 0 && listen(listener_.get(), 128) == 0 &&
        getsockname(listener_.get(), own.get(), &own.size) == 0);
  port_ = ntohs(own.address.sin_port);
  thread_ = std::thread([this] { Forward(); });
}

Proxy::~Proxy() {
  closing_ = true;
  thread_.join();
}

void Proxy::Cut() {
  for (cutting_ = true; cutting_;) absl::SleepFor(absl::Milliseconds(1));
}

void Proxy::Forward() {
  for (std::list<Pair> pairs; !closing_;) {
    if (cutting_) {
      pairs.clear();
      cutting_ = false;
    }
    std::vector<pollfd> watched = {{listener_.get(), POLLIN}};
    for (const Pair& pair : pairs) {
      for (const int end : {0, 1}) {
        const int events =
            (pair.unsent[1 - end].empty() ? POLLIN : 0) | (pair.unsent[end].empty() ? 0 : POLLOUT);
        watched.push_back({pair.ends[end].get(), static_cast<decltype(pollfd::events)>(events)});
      }
    }
    if (poll(watched.data(), watched.size(), 5) <= 0) continue;
    std::erase_if(pairs,
                  [&](Pair& pair) { return !pair.Pump(0, false) || !pair.Pump(1, dropping_); });

    Pair pair{{Descriptor(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)), Socket()}};
    if (!pair.ends[0].valid()) continue;
    Loopback upstream(upstream_port_);
    if (connect(pair.ends[1].get(), upstream.get(), upstream.size) != 0) continue;
    const int on = 1;
    for (const Descriptor& end : pair.ends)
      setsockopt(end.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    pairs.push_back(std::move(pair));
  }
}

int SparePort() {
  // The UDP port of the same number stays bound, so that no other test picks this one while its
  // server is down.
  const int reservation = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  static std::atomic<int> next = 0;
  for (;;) {
    Loopback spare(10'000 + (next++ % 20'000));
    if (bind(Socket().get(), spare.get(), spare.size) == 0 &&
        bind(reservation, spare.get(), spare.size) == 0) {
      return ntohs(spare.address.sin_port);
    }
  }
}

}  // namespace tiepoint::testing
