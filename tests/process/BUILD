load("//tools/bazel:rules.bzl", "gtest", "program")

program(
    name = "rank",
    testonly = True,
    srcs = ["rank.cc"],
    deps = [
        "//base",
        "//client",
        "@system//:absl_flags",
    ],
)

gtest(
    name = "process_test",
    size = "medium",
    srcs = glob(["*_test.cc"]),
    data = [
        ":rank",
        "//cli:tiepoint",
        "//examples:demo",
        "//examples:minimal",
        "//server:tiepointd",
    ],
    shard_count = 3,
    # mpirun needs the real /tmp and /dev/shm.
    tags = ["no-sandbox"],
    deps = [
        "//base",
        "//client",
        "//proto:admin",
        "//proto:admin_grpc",
        "//proto:coordinator_grpc",
        "//proto:layout",
        "//proto:reader",
        "//proto:reader_grpc",
        "//proto:roster",
        "//proto:writer",
        "//proto:writer_grpc",
        "//rpc",
        "//shard",
        "//shard/geometry",
        "//shard/plan",
        "//tests/support",
        "@system//:absl",
    ],
)
