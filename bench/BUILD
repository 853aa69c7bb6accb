cc_library(
    name = "disk_limit",
    srcs = ["disk_limit.cc"],
    hdrs = ["disk_limit.h"],
    deps = [
        "//base",
        "@system//:absl",
    ],
)

cc_binary(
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

cc_binary(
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

cc_binary(
    name = "many_ranks",
    srcs = ["many_ranks.cc"],
    deps = [
        "//base",
        "//client",
        "@system//:absl",
        "@system//:absl_flags",
    ],
)
