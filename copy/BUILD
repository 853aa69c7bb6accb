load("//tools/bazel:rules.bzl", "library")

# Copying checkpoints between runs, one by one or as a mirror, and amending one.
library(
    name = "copy",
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
        "//convert",
        "//rpc",
        "//shard:headers",
        "//shard/geometry",
        "//store",
        "//store:open",
        "//store/catalogue",
        "//store/format",
        "@system//:absl",
    ],
)
