#include "rpc/process_setup.h"

#include <grpc/grpc.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>

#include "absl/base/call_once.h"
#include "absl/strings/str_cat.h"

namespace tiepoint {

void InitializeGrpc() {
  static absl::once_flag once;
  absl::call_once(once, [] {
    // Only this variable chooses gRPC's resolver, and gRPC reads it once. Another copy of gRPC in
    // this process, and its children, should not inherit it.
    constexpr const char* kVariable = "GRPC_DNS_RESOLVER";
    const bool is_chosen = std::getenv(kVariable) != nullptr;
    if (!is_chosen) setenv(kVariable, "native", /*replace=*/0);
    grpc_init();
    if (!is_chosen) unsetenv(kVariable);
  });
}

std::vector<std::pair<std::string, int>> FlowControlArguments() {
  // gRPC would size its window by a ping after each message, which nearly doubles a coordinator's
  // work. A fixed one is enough, as it is larger than TCP's own usually gets.
  return {{GRPC_ARG_HTTP2_BDP_PROBE, 0},
          {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 32 << 20},
          {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 8 << 20}};
}

absl::Status AllowConnectionsFrom(int ranks, bool takes_data) {
  // Each rank has one connection for control and perhaps one for data. The rest is for files.
  const rlim_t needed = ((takes_data ? 2 : 1) * static_cast<rlim_t>(ranks)) + 64;
  // The program that we are part of needs some too.
  const rlim_t wanted = needed + 768;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= wanted) return absl::OkStatus();
  limit.rlim_cur = std::min(limit.rlim_max, 2 * wanted);
  if (setrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur >= needed) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("serving ", ranks, " ranks takes ", needed,
                   " file descriptors, and the limit (ulimit -Hn) is ", limit.rlim_max));
}

}  // namespace tiepoint
