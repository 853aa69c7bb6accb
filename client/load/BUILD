load("//tools/bazel:rules.bzl", "gtest", "library")

# Reading an open checkpoint into memory.
library(
    name = "load",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//client:__subpackages__",
    ],
    deps = [
        "//base",
        "//client:headers",
        "//client/session",
        "//proto:common",
        "//proto:reader",
        "//rpc",
        "//shard",
        "//shard:headers",
        "//shard/geometry",
        "//shard/plan",
        "//shard/value",
        "//store",
        "//store:open",
        "//store/format",
        "@system//:absl",
    ],
    alwayslink = True,
)

gtest(
    name = "read_ring_test",
    deps = [
        ":load",
        "//tests/support",
    ],
)
