#ifndef TIEPOINT_TESTS_SUPPORT_PROXY_H_
#define TIEPOINT_TESTS_SUPPORT_PROXY_H_

#include <atomic>
#include <string>
#include <thread>

#include "base/posix.h"

namespace tiepoint::testing {

// Forwards TCP connections from a free loopback port to another, until it is told to cut them.
class Proxy {
 public:
  explicit Proxy(int upstream_port);
  ~Proxy();

  std::string address() const { return "127.0.0.1:" + std::to_string(port_); }

  // Breaks the connections that are open, and returns once that is done.
  void Cut();
  // While set, what the server sends is lost.
  void DropAnswers(bool drop) { dropping_ = drop; }

 private:
  void Forward();

  const int upstream_port_;
  const Descriptor listener_;
  int port_ = 0;
  std::atomic<bool> cutting_ = false;
  std::atomic<bool> dropping_ = false;
  std::atomic<bool> closing_ = false;
  std::thread thread_;
};

// A loopback port that was free a moment ago, and that the kernel does not hand out by itself. So a
// server can be restarted on it.
int SparePort();

}  // namespace tiepoint::testing

#endif  // TIEPOINT_TESTS_SUPPORT_PROXY_H_
