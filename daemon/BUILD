load("//tools/bazel:rules.bzl", "library")

# What tiepointd adds to the server: options, signals and metrics.
library(
    name = "daemon",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//server:__pkg__"],
    deps = [
        "//base",
        "//keeper",
        "//rpc",
        "//server",
        "//server:options",
        "//shard:headers",
        "//store:open",
        "//store/catalogue",
        "@system//:absl",
        "@system//:prometheus",
    ],
    alwayslink = True,
)
