load("//tools/bazel:rules.bzl", "library")

# Results as JSON, for the command and for the page.
library(
    name = "json",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:programs"],
    deps = [
        "//base",
        "//client:headers",
        "//proto:admin",
        "//shard/geometry",
        "//stats",
        "@system//:absl",
        "@system//:protobuf",
    ],
)
