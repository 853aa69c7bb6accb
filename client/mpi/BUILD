cc_library(
    name = "mpi",
    srcs = ["mpi.cc"],
    hdrs = ["mpi.h"],
    visibility = ["//visibility:public"],
    deps = [
        "//base",
        "//client",
        "@system//:absl",
        "@system//:mpi",
    ],
)
