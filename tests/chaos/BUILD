load("//tools/bazel:rules.bzl", "program")

program(
    name = "chaos",
    testonly = True,
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    deps = [
        "//base",
        "//client",
        "//shard",
        "//store",
        "//store:open",
        "//tests/support",
        "@system//:absl",
        "@system//:absl_flags",
    ],
)
