cc_library(
    name = "disk_limit",
    srcs = ["disk_limit.cc"],
    hdrs = ["disk_limit.h"],
    deps = [
        "//shard",
        "//store",
    ],
)

cc_binary(
    name = "limits",
    srcs = ["limits.cc"],
    deps = [
        ":disk_limit",
        "//client",
        "//proto:writer_grpc",
        "@system//:absl_flags",
    ],
)

cc_binary(
    name = "mpi_save",
    srcs = ["mpi_save.cc"],
    deps = [
        ":disk_limit",
        "//client/mpi",
        "@system//:absl_flags",
    ],
)

cc_binary(
    name = "many_ranks",
    srcs = ["many_ranks.cc"],
    deps = [
        "//client",
        "//store",
        "@system//:absl_flags",
    ],
)
