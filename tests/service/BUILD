load("//tools/bazel:rules.bzl", "gtest")

# Ranks are threads here, and the server is in the same process.
gtest(
    name = "service_test",
    size = "large",
    srcs = glob(
        ["*_test.cc"],
        exclude = [
            "*watch_test.cc",
            "rescue_test.cc",
        ],
    ),
    data = ["//tests:formats"],
    shard_count = 2,
    deps = [
        "//base",
        "//client",
        "//server/coordinator",
        "//shard",
        "//shard/geometry",
        "//shard/plan",
        "//store",
        "//store/catalogue",
        "//store/folder",
        "//store/format",
        "//tests/support",
        "//tests/support:service",
        "@system//:absl",
    ],
)

gtest(
    name = "watch_test",
    srcs = glob(["*watch_test.cc"]),
    deps = [
        "//client",
        "//client/run",
        "//proto:reader_grpc",
        "//rpc",
        "//store/folder",
        "//store/watch",
        "//tests/support",
        "//tests/support:service",
        "@system//:absl",
    ],
)

# Apart, since CI also runs it under ThreadSanitizer.
gtest(
    name = "rescue_test",
    deps = [
        "//base",
        "//client",
        "//client/memory",
        "//keeper",
        "//snapshot",
        "//tests/support",
        "//tests/support:service",
        "@system//:absl",
    ],
)
