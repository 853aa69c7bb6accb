cc_library(
    name = "mpi",
    srcs = ["mpi.cc"],
    hdrs = ["mpi.h"],
    visibility = ["//visibility:public"],
    deps = [
        "//client",
        "//shard",
        "@system//:mpi",
    ],
)
