load("//tools/bazel:rules.bzl", "gtest", "library")

# Matches up the ranks, plans each save and commits it.
library(
    name = "coordinator",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//server:__subpackages__",
    ],
    deps = [
        "//base",
        "//proto:admin",
        "//proto:common",
        "//proto:coordinator",
        "//proto:layout",
        "//proto:roster",
        "//rpc",
        "//server:options",
        "//server/preemption",
        "//server/saves",
        "//server/writer",
        "//shard",
        "//shard:headers",
        "//shard/geometry",
        "//shard/plan",
        "//shard/value",
        "//store",
        "//store/catalogue",
        "//store/format",
        "@system//:absl",
    ],
)

gtest(
    name = "coordinator_test",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":coordinator",
        "//rpc",
        "//server/writer",
        "//shard/plan",
        "//store",
        "//store/folder",
        "//tests/support",
    ],
)
