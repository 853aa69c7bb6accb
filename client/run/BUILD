load("//tools/bazel:rules.bzl", "library")

# Listing, opening and changing a run, in storage or through a server.
library(
    name = "run",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//client:__subpackages__",
    ],
    deps = [
        "//base",
        "//client:headers",
        "//client/load",
        "//client/session",
        "//proto:admin",
        "//proto:admin_grpc",
        "//proto:common",
        "//proto:coordinator",
        "//proto:reader",
        "//proto:reader_grpc",
        "//rpc",
        "//shard:headers",
        "//store",
        "//store:open",
        "//store/admin",
        "//store/catalogue",
        "//store/format",
        "//store/watch",
        "@system//:absl",
        "@system//:grpc",
        "@system//:protobuf",
    ],
    alwayslink = True,
)
