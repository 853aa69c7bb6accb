load("//tools/bazel:rules.bzl", "library")

# Serves the last snapshot of a job that has ended to the next job.
library(
    name = "offer",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:programs"],
    deps = [
        "//base",
        "//client/session",
        "//keeper/peers",
        "//proto:offer",
        "//proto:offer_grpc",
        "//rpc",
        "//shard",
        "//shard/geometry",
        "//shard/plan",
        "//shard/value",
        "//store",
        "//store/format",
        "@system//:absl",
    ],
)
