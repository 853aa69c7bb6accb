load("//tools/bazel:rules.bzl", "gtest")

# `./dev test s3` runs it, beside the store that it needs.
gtest(
    name = "s3_test",
    srcs = glob(["*_test.cc"]),
    tags = ["s3"],
    deps = [
        "//base",
        "//proto:journal",
        "//shard/geometry",
        "//store",
        "//store:open",
        "//store/catalogue",
        "//store/format",
        "//store/s3",
        "//tests/support",
        "//tests/support:service",
        "@system//:absl",
    ],
)
