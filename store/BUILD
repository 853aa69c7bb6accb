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
        "//proto:journal",
        "//proto:manifest",
        "//proto:value",
        "//shard",
        "@system//:absl",
        "@system//:isal",
        "@system//:protobuf",
        "@system//:s3",
    ],
)

gtest(
    name = "store_test",
    srcs = glob(["*_test.cc"]),
    linkopts = ["-Wl,--wrap=fsync,--wrap=pwrite"],
    deps = [
        ":store",
        "//tests/support",
    ],
)
