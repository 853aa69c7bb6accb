load("//tools/bazel:rules.bzl", "gtest", "library")

# Lets a snapshot survive the loss of a host.
library(
    name = "parity",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    visibility = ["//:programs"],
    deps = [
        "//base",
        "//keeper/peers",
        "//proto:layout",
        "//proto:parity",
        "//proto:parity_grpc",
        "//rpc",
        "//shard/geometry",
        "//snapshot",
        "@system//:absl",
        "@system//:isal",
    ],
)

gtest(
    name = "group_test",
    deps = [":parity"],
)
