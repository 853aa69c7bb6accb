load("//tools/bazel:rules.bzl", "library")

# Finds the coordinator. Where there is no daemon, it starts the servers in the ranks.
library(
    name = "embedded",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//client:__subpackages__",
    ],
    deps = [
        "//base",
        "//client:headers",
        "//client/run",
        "//client/session",
        "//proto:coordinator",
        "//rpc",
        "//server",
        "//store",
        "//store:open",
        "//store/admin",
        "//store/catalogue",
        "@system//:absl",
    ],
)
