load("//tools/bazel:rules.bzl", "library")

# Fetches windows from the ranks and writes them.
library(
    name = "writer",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//bench/programs/large_job:__pkg__",
        "//server:__subpackages__",
    ],
    deps = [
        "//base",
        "//proto:roster",
        "//proto:roster_grpc",
        "//proto:writer",
        "//rpc",
        "//server:options",
        "//shard/geometry",
        "//store",
        "@system//:absl",
    ],
)
