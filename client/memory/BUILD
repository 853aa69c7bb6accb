load("//tools/bazel:rules.bzl", "library")

# Reading an earlier job's last snapshot from the memory of its keepers.
library(
    name = "memory",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//client:__subpackages__",
    ],
    deps = [
        "//base",
        "//client:headers",
        "//client/load",
        "//client/run",
        "//proto:coordinator",
        "//proto:offer",
        "//proto:offer_grpc",
        "//rpc",
        "//shard/geometry",
        "//shard/plan",
        "//store",
        "//store/format",
        "@system//:absl",
    ],
)
