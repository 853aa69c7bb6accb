load("//tools/bazel:rules.bzl", "library")

# An object store as the storage, and its commit protocol.
library(
    name = "s3",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//store:__subpackages__",
    ],
    deps = [
        "//base",
        "//proto:journal",
        "//shard:headers",
        "//store",
        "//store/catalogue",
        "//store/format",
        "@system//:absl",
        "@system//:isal",
        "@system//:s3",
    ],
)
