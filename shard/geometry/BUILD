load("//tools/bazel:rules.bzl", "gtest", "library")

# Boxes of tensors as ranges of bytes, and their checksums.
library(
    name = "geometry",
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
        "//shard",
        "//shard:headers",
        "@system//:absl",
        "@system//:isal",
    ],
)

gtest(
    name = "geometry_test",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":geometry",
        "//tests/support",
    ],
)
