#ifndef TIEPOINT_CLIENT_RUN_TARGET_H_
#define TIEPOINT_CLIENT_RUN_TARGET_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "rpc/wire.h"

namespace tiepoint {

// What names a run: a folder, s3://BUCKET/PREFIX, or grpc[s]://HOST:PORT/RUN.
struct Target {
  // A daemon's bare address gives an empty `run`.
  static absl::StatusOr<Target> Parse(std::string_view text);
  // Refuses a bare address.
  static absl::StatusOr<Target> ParseRun(std::string_view text);

  std::optional<Address> daemon;
  std::string run;  // its name on the daemon, or its root
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_RUN_TARGET_H_
