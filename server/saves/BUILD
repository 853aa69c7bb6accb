load("//tools/bazel:rules.bzl", "library")

# The policies of saves: a job's own, a rescue, a copy and an average.
library(
    name = "saves",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//server:__subpackages__",
    ],
    deps = [
        "//base",
        "//proto:coordinator",
        "//server:options",
        "//server/preemption",
        "//shard",
        "//shard:headers",
        "//shard/plan",
        "//snapshot:rescue_rule",
        "//store/catalogue",
        "//store/format",
        "@system//:absl",
    ],
)
