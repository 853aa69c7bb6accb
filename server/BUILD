load("//tools/bazel:rules.bzl", "gtest", "library")

library(
    name = "options",
    srcs = [
        "access.cc",
        "peer_user.cc",
    ],
    hdrs = [
        "access.h",
        "options.h",
        "peer_user.h",
    ],
    visibility = [
        "//bench/programs/large_job:__pkg__",
        "//daemon:__pkg__",
        "//keeper:__subpackages__",
        "//server:__subpackages__",
    ],
    deps = [
        "//base",
        "//proto:common",
        "//rpc",
        "//store",
        "@system//:absl",
        "@system//:grpc",
    ],
)

library(
    name = "server",
    srcs = ["server.cc"],
    hdrs = ["server.h"],
    visibility = [
        "//:programs",
        "//client:__subpackages__",
        "//server:__subpackages__",
    ],
    deps = [
        ":options",
        "//base",
        "//proto:admin",
        "//proto:coordinator_grpc",
        "//proto:roster_grpc",
        "//proto:writer_grpc",
        "//rpc",
        "//server/coordinator",
        "//server/services",
        "//server/writer",
        "//store/catalogue",
        "@system//:absl",
        "@system//:grpc",
    ],
)

gtest(
    name = "peer_user_test",
    deps = [
        ":options",
        "//base",
        "@system//:absl",
    ],
)

cc_binary(
    name = "tiepointd",
    visibility = ["//visibility:public"],
    deps = ["//daemon"],
)
