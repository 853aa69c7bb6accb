load("//tools/bazel:rules.bzl", "library")

# As "tiepoint/client/mpi/mpi.h".
cc_library(
    name = "prefixed_headers",
    hdrs = ["mpi.h"],
    include_prefix = "tiepoint/client/mpi",
)

library(
    name = "mpi",
    srcs = ["mpi.cc"],
    hdrs = ["mpi.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":prefixed_headers",
        "//client",
        "@system//:absl",
        "@system//:mpi",
    ],
)
