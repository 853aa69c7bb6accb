load("//tools/bazel:rules.bzl", "gtest")

# Ranks are threads here, and the server is in the same process.
gtest(
    name = "service_test",
    size = "medium",
    srcs = [
        "format_test.cc",
        "geometry_test.cc",
        "jobs_test.cc",
        "limits_test.cc",
        "power_cut_test.cc",
        "reconnect_test.cc",
        "retention_test.cc",
        "slow_storage_test.cc",
        "state_test.cc",
        "storage_faults_test.cc",
        "ties_test.cc",
        "writers_test.cc",
    ],
    data = glob(["formats/**"]),
    shard_count = 2,
    deps = ["//tests/support:service"],
)

cc_binary(
    name = "rank",
    testonly = True,
    srcs = ["rank.cc"],
    deps = [
        "//client",
        "@system//:absl_flags",
    ],
)

gtest(
    name = "process_test",
    size = "medium",
    srcs = [
        "access_test.cc",
        "crash_test.cc",
        "mpi_test.cc",
        "programs_test.cc",
        "rpc_test.cc",
    ],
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
        "//client",
        "//tests/support",
    ],
)

# `./dev test s3` runs it, beside the store that it needs.
gtest(
    name = "s3_test",
    srcs = [
        "s3_client_test.cc",
        "s3_test.cc",
    ],
    tags = ["s3"],
    deps = ["//tests/support:service"],
)
