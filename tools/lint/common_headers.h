// The second layer: the other libraries that most files include. It is compiled without the bodies
// of its functions, since walking those would double clang-tidy's time.

#include <chrono>
#include <filesystem>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/log/log.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_split.h"
#include "gmock/gmock.h"
#include "tiepoint/v1/admin.grpc.pb.h"
#include "tiepoint/v1/coordinator.grpc.pb.h"
#include "tiepoint/v1/layout.pb.h"
#include "tiepoint/v1/roster.pb.h"
#include "tiepoint/v1/value.pb.h"
#include "tiepoint/v1/writer.pb.h"
