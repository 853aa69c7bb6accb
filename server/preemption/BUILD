load("//tools/bazel:rules.bzl", "library")

# The coordinator's part in agreeing on a step, and in rescuing a job that has died.
library(
    name = "preemption",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//server:__subpackages__",
    ],
    deps = [
        "//base",
        "//proto:coordinator",
        "//rpc",
        "//store",
        "//store/catalogue",
        "@system//:absl",
    ],
)
