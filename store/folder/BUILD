load("//tools/bazel:rules.bzl", "library")

# A file system as the storage, and its commit protocol.
library(
    name = "folder",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//server:__subpackages__",
        "//store:__subpackages__",
    ],
    deps = [
        "//base",
        "//shard:headers",
        "//store",
        "//store/catalogue",
        "//store/format",
        "@system//:absl",
        "@system//:protobuf",
    ],
)
