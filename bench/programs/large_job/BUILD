load("//tools/bazel:rules.bzl", "program")

program(
    name = "large_job",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    deps = [
        "//base",
        "//client",
        "//client/session",
        "//proto:roster_grpc",
        "//rpc",
        "//server:options",
        "//server/writer",
        "//shard/geometry",
        "//shard/plan",
        "//store",
        "//store:open",
        "@system//:absl",
        "@system//:absl_flags",
    ],
)
