// What most files include. clang-tidy is given these precompiled, which saves most of its time.

#include <algorithm>
#include <filesystem>
#include <map>
#include <thread>

#include "absl/container/flat_hash_map.h"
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
