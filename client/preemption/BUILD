load("//tools/bazel:rules.bzl", "library")

# Agreeing on a step to stop at, and the snapshots that a keeper holds.
library(
    name = "preemption",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//client:__subpackages__",
    ],
    deps = [
        "//base",
        "//client:headers",
        "//client/save",
        "//client/session",
        "//proto:coordinator",
        "//proto:keeper",
        "//proto:layout",
        "//shard",
        "//shard/geometry",
        "//store",
        "//store:open",
        "@system//:absl",
    ],
)
