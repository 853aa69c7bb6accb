load(":precompiled_header.bzl", "precompiled_header")
load(":rules.bzl", "UNOPTIMISED")

package(default_visibility = ["//visibility:public"])

# Parsing these is half of the time that a typical source takes to compile.
COMMON = [
    "algorithm",
    "deque",
    "filesystem",
    "map",
    "set",
    "span",
    "thread",
    "absl/container/flat_hash_map.h",
    "absl/container/flat_hash_set.h",
    "absl/status/statusor.h",
    "absl/strings/str_split.h",
    "absl/synchronization/mutex.h",
    "google/protobuf/extension_set.h",
    "google/protobuf/generated_message_reflection.h",
    "google/protobuf/map_field.h",
    "google/protobuf/message.h",
    "grpcpp/grpcpp.h",
    "grpcpp/impl/proto_utils.h",
]

precompiled_header(
    name = "optimised",
    includes = COMMON,
)

precompiled_header(
    name = "unoptimised",
    copts = UNOPTIMISED,
    includes = COMMON + ["gmock/gmock.h"],
)
