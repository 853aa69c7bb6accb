load("//tools/bazel:rules.bzl", "library")

# The coordinator's part in agreeing on a step, in holding a run's line, and in waiting for rescues.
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
        "//snapshot:rescue_rule",
        "//store",
        "//store/catalogue",
        "@system//:absl",
    ],
)
