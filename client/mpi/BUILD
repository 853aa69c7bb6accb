load("//tools/bazel:rules.bzl", "library")

# Its header is included as "tiepoint/client/mpi/mpi.h".
library(
    name = "mpi",
    srcs = ["mpi.cc"],
    hdrs = ["mpi.h"],
    include_prefix = "tiepoint/client/mpi",
    visibility = ["//visibility:public"],
    deps = [
        "//client",
        "@system//:absl",
        "@system//:mpi",
    ],
)
