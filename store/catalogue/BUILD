load("//tools/bazel:rules.bzl", "library")

# The checkpoints of one run, and the changes to it.
library(
    name = "catalogue",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//client:__subpackages__",
        "//server:__subpackages__",
        "//store:__subpackages__",
    ],
    deps = [
        "//base",
        "//proto:common",
        "//proto:manifest",
        "//proto:reader",
        "//shard",
        "//shard:headers",
        "//shard/geometry",
        "//store",
        "//store/format",
        "@system//:absl",
        "@system//:protobuf",
    ],
)
