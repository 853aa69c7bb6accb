load("//tools/bazel:rules.bzl", "gtest")

package(default_visibility = [
    "//:programs",
    "//client:__subpackages__",
    "//server:__pkg__",
])

cc_library(
    name = "rpc",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//shard",
        "//store",
        "@system//:absl",
        "@system//:grpc",
    ],
)
