load("//tools/bazel:rules.bzl", "library")

# The sizes of the values in a checkpoint's tensors, and how they move over a run.
library(
    name = "stats",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:programs"],
    deps = [
        "//base",
        "//client:headers",
        "//client/load",
        "//client/run",
        "//convert",
        "//shard:headers",
        "//shard/geometry",
        "//store",
        "//store/catalogue",
        "@system//:absl",
    ],
)
