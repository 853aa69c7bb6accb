load("//tools/bazel:rules.bzl", "library")

# A rank's streams to the coordinator and the writers.
library(
    name = "session",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//client:__subpackages__",
    ],
    deps = [
        "//base",
        "//client:headers",
        "//proto:coordinator",
        "//proto:coordinator_grpc",
        "//proto:writer",
        "//proto:writer_grpc",
        "//rpc",
        "//shard:headers",
        "//shard/geometry",
        "//shard/plan",
        "@system//:absl",
        "@system//:grpc",
    ],
)
