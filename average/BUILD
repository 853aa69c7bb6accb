load("//tools/bazel:rules.bzl", "library")

# The mean of checkpoints, as a checkpoint.
library(
    name = "average",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:programs"],
    deps = [
        "//base",
        "//client:headers",
        "//client/load",
        "//client/run",
        "//client/save",
        "//convert",
        "//shard",
        "//shard:headers",
        "//shard/geometry",
        "//shard/value",
        "//store",
        "//store/catalogue",
        "//store/format",
        "@system//:absl",
    ],
)
