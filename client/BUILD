# With //shard:public_headers, the interface that later releases keep. The rest may change.
filegroup(
    name = "public_headers",
    srcs = [
        "checkpoint.h",
        "checkpointer.h",
        "info.h",
        "options.h",
        "run_client.h",
    ],
    visibility = ["//:__subpackages__"],
)

cc_library(
    name = "client",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//visibility:public"],
    deps = [
        "//proto:admin_grpc",
        "//proto:coordinator_grpc",
        "//proto:reader_grpc",
        "//proto:writer_grpc",
        "//rpc",
        "//server",
        "//shard",
        "//store",
        "@system//:absl",
        "@system//:grpc",
    ],
    # libtiepoint.so keeps what nothing in it calls.
    alwayslink = True,
)
