load("//tools/bazel:rules.bzl", "library")

# Lets a snapshot survive the loss of a host.
library(
    name = "parity",
    srcs = glob(["*.cc"]),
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
