load("//tools/bazel:rules.bzl", "library")

# What one host's keeper holds of a job, and how it reaches the job's other keepers.
library(
    name = "peers",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:programs"],
    deps = [
        "//base",
        "//client/memory",
        "//client/session",
        "//proto:coordinator",
        "//proto:keeper",
        "//rpc",
        "//server:options",
        "//snapshot",
        "//snapshot:keeper_socket",
        "@system//:absl",
        "@system//:grpc",
    ],
)
