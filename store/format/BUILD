load("//tools/bazel:rules.bzl", "gtest", "library")

# The files of one checkpoint.
library(
    name = "format",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//client:__subpackages__",
        "//server:__subpackages__",
        "//store:__subpackages__",
    ],
    deps = [
        "//base",
        "//proto:manifest",
        "//proto:value",
        "//shard",
        "//shard:headers",
        "//shard/geometry",
        "//shard/plan",
        "//shard/value",
        "//store",
        "@system//:absl",
        "@system//:protobuf",
    ],
)

gtest(
    name = "format_test",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":format",
        "//shard/geometry",
        "//store/folder",
        "//tests/support",
        "@system//:absl",
    ],
)
