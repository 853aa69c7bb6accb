load("//tools/bazel:rules.bzl", "library")

PUBLIC_HEADERS = [
    "checkpoint.h",
    "checkpointer.h",
    "info.h",
    "options.h",
    "run_client.h",
]

# As "tiepoint/client/NAME.h".
cc_library(
    name = "prefixed_headers",
    hdrs = PUBLIC_HEADERS,
    include_prefix = "tiepoint/client",
)

# Also as "client/NAME.h", which release 1 had.
cc_library(
    name = "headers",
    hdrs = PUBLIC_HEADERS,
    visibility = [
        "//:programs",
        "//client:__subpackages__",
    ],
    deps = [
        ":prefixed_headers",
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
        "//client/preemption",
        "//client/run",
        "//client/save",
        "//client/session",
        "//shard:headers",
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
