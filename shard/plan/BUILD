load("//tools/bazel:rules.bzl", "gtest", "library")

# From the ranks' layouts to the plan of a save or a load.
library(
    name = "plan",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//client:__subpackages__",
        "//server:__subpackages__",
        "//store:__subpackages__",
    ],
    deps = [
        "//base",
        "//proto:assembly",
        "//proto:layout",
        "//proto:notes",
        "//proto:value",
        "//shard",
        "//shard:headers",
        "//shard/geometry",
        "//shard/value",
        "@system//:absl",
    ],
)

gtest(
    name = "plan_test",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":plan",
        "//shard/geometry",
        "//tests/support",
    ],
)
