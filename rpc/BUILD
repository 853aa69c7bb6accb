load("//tools/bazel:rules.bzl", "gtest", "library")

# What both ends of a connection share.
library(
    name = "rpc",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//client:__subpackages__",
        "//server:__subpackages__",
    ],
    deps = [
        "//base",
        "//proto:coordinator",
        "//shard:headers",
        "@system//:absl",
        "@system//:grpc",
    ],
)

gtest(
    name = "rpc_test",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":rpc",
        "//tests/support",
    ],
)
