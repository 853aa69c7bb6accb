load("//tools/bazel:rules.bzl", "library", "program")

library(
    name = "disk_limit",
    srcs = ["disk_limit.cc"],
    hdrs = ["disk_limit.h"],
    deps = [
        "//base",
        "@system//:absl",
    ],
)

program(
    name = "limits",
    srcs = ["limits.cc"],
    deps = [
        ":disk_limit",
        "//base",
        "//proto:writer_grpc",
        "//rpc",
        "//store:open",
        "//store/s3",
        "@system//:absl",
        "@system//:absl_flags",
    ],
)

program(
    name = "mpi_save",
    srcs = ["mpi_save.cc"],
    deps = [
        ":disk_limit",
        "//base",
        "//client/mpi",
        "@system//:absl",
        "@system//:absl_flags",
    ],
)

program(
    name = "many_ranks",
    srcs = ["many_ranks.cc"],
    deps = [
        "//base",
        "//client",
        "@system//:absl",
        "@system//:absl_flags",
    ],
)
