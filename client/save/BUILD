load("//tools/bazel:rules.bzl", "gtest", "library")

# A save on the rank, before and beside the streaming.
library(
    name = "save",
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

gtest(
    name = "uncached_copy_test",
    deps = [":save"],
)
