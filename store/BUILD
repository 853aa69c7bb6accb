load("//tools/bazel:rules.bzl", "gtest")

package(default_visibility = [
    "//:programs",
    "//client:__subpackages__",
    "//rpc:__pkg__",
    "//server:__pkg__",
])

cc_library(
    name = "store",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//proto:common",
        "//proto:manifest",
        "//proto:value",
        "//shard",
        "@system//:absl",
        "@system//:protobuf",
    ],
)
