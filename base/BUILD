load("//tools/bazel:rules.bzl", "gtest", "library")

# What every layer uses, and what knows nothing of tensors or runs.
library(
    name = "base",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//client:__subpackages__",
        "//rpc:__subpackages__",
        "//server:__subpackages__",
        "//shard:__subpackages__",
        "//store:__subpackages__",
    ],
    deps = [
        "//proto:common",
        "//shard:headers",
        "@system//:absl",
        "@system//:protobuf",
    ],
    alwayslink = True,
)

gtest(
    name = "base_test",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":base",
        "//tests/support",
    ],
)
