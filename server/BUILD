package(default_visibility = ["//:programs"])

cc_library(
    name = "server",
    srcs = glob(
        ["*.cc"],
        exclude = [
            "*_test.cc",
            "main.cc",
            "monitor.cc",
        ],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["monitor.h"],
    ),
    # With a folder target, rank 0 runs a server.
    visibility = [
        "//:programs",
        "//client:__pkg__",
    ],
    deps = [
        "//proto:admin_grpc",
        "//proto:coordinator_grpc",
        "//proto:reader_grpc",
        "//proto:roster_grpc",
        "//proto:writer_grpc",
        "//rpc",
        "//shard",
        "//store",
        "@system//:absl",
        "@system//:grpc",
    ],
)

cc_binary(
    name = "tiepointd",
    srcs = [
        "main.cc",
        "monitor.cc",
        "monitor.h",
    ],
    copts = ["-O1"],
    visibility = ["//visibility:public"],
    deps = [
        ":server",
        "//shard",
        "//store",
        "@system//:prometheus",
    ],
)
