load("//tools/bazel:rules.bzl", "library")

# A save on the rank, before and beside the streaming.
library(
    name = "save",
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
        "//client/session",
        "//shard",
        "//shard:headers",
        "//shard/geometry",
        "//shard/plan",
        "//store",
        "@system//:absl",
    ],
    alwayslink = True,
)
