load("//tools/bazel:rules.bzl", "gtest", "library")

# When a snapshot is committed. The ranks and the keepers' coordinator share it.
library(
    name = "rescue_rule",
    srcs = ["rescue_rule.cc"],
    hdrs = ["rescue_rule.h"],
    visibility = [
        "//:programs",
        "//server:__subpackages__",
    ],
    deps = [
        "//base",
        "//proto:coordinator",
        "//shard",
        "//shard:headers",
        "//store/catalogue",
        "@system//:absl",
    ],
)

library(
    name = "keeper_socket",
    srcs = ["keeper_socket.cc"],
    hdrs = ["keeper_socket.h"],
    visibility = ["//:programs"],
    deps = [
        "//base",
        "//proto:keeper",
        "//store",
        "@system//:absl",
    ],
)

# A rank's copies of its state, for asynchronous saves and for its keeper.
library(
    name = "snapshot",
    srcs = glob(
        ["*.cc"],
        exclude = [
            "*_test.cc",
            "keeper_socket.cc",
            "rescue_rule.cc",
        ],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = [
            "keeper_socket.h",
            "rescue_rule.h",
        ],
    ),
    visibility = [
        "//:programs",
        "//client:__pkg__",
    ],
    deps = [
        ":keeper_socket",
        ":rescue_rule",
        "//base",
        "//client:headers",
        "//client/save",
        "//client/session",
        "//proto:coordinator",
        "//proto:keeper",
        "//proto:layout",
        "//rpc",
        "//shard",
        "//shard/geometry",
        "//shard/value",
        "//store",
        "//store:open",
        "//wrapper:reports",
        "@system//:absl",
    ],
)

gtest(
    name = "snapshot_test",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":rescue_rule",
        ":snapshot",
        "//tests/support",
    ],
)
