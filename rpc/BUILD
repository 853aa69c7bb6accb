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
        "//proto:coordinator",
        "//shard",
        "//store",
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
