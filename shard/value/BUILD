load("//tools/bazel:rules.bzl", "gtest", "library")

# Plain values as they are sent, merged and stored.
library(
    name = "value",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//client:__subpackages__",
        "//server:__subpackages__",
        "//shard:__subpackages__",
        "//store:__subpackages__",
    ],
    deps = [
        "//base",
        "//proto:value",
        "//shard",
        "//shard:headers",
        "//shard/geometry",
        "@system//:absl",
        "@system//:protobuf",
    ],
)

gtest(
    name = "value_test",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":value",
        "//shard",
        "//tests/support",
    ],
)
