load("//tools/bazel:rules.bzl", "library")

# Checkpoints to and from the folders of other tools, and their comparison.
library(
    name = "convert",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:programs"],
    deps = [
        "//base",
        "//client:headers",
        "//client/embedded",
        "//client/load",
        "//client/run",
        "//client/save",
        "//client/session",
        "//shard",
        "//shard:headers",
        "//shard/geometry",
        "//shard/plan",
        "//store",
        "//store:open",
        "//store/catalogue",
        "//store/folder",
        "//store/format",
        "@system//:absl",
    ],
)
