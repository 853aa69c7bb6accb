load("//tools/bazel:rules.bzl", "library")

# The public headers, included as "tiepoint/client/NAME.h".
cc_library(
    name = "headers",
    hdrs = [
        "checkpoint.h",
        "checkpointer.h",
        "info.h",
        "options.h",
        "run_client.h",
    ],
    include_prefix = "tiepoint/client",
    visibility = [
        "//:programs",
        "//client:__subpackages__",
    ],
    deps = [
        "//shard:headers",
        "@system//:absl",
    ],
)

library(
    name = "implementation",
    srcs = [
        "checkpointer.cc",
        "collective.cc",
    ],
    hdrs = ["collective.h"],
    deps = [
        ":headers",
        "//base",
        "//client/embedded",
        "//client/load",
        "//client/memory",
        "//client/preemption",
        "//client/run",
        "//client/save",
        "//client/session",
        "//shard:headers",
        "//snapshot",
        "//store",
        "@system//:absl",
    ],
    alwayslink = True,
)

# What users depend on. They see only the public headers.
cc_library(
    name = "client",
    implementation_deps = [":implementation"],
    visibility = ["//visibility:public"],
    deps = [":headers"],
)
