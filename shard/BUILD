load("//tools/bazel:rules.bzl", "library")

PUBLIC_HEADERS = [
    "dtype.h",
    "errors.h",
    "piece.h",
    "state.h",
    "value.h",
]

# As "tiepoint/shard/NAME.h".
cc_library(
    name = "prefixed_headers",
    hdrs = PUBLIC_HEADERS,
    include_prefix = "tiepoint/shard",
)

# Also as "shard/NAME.h", which release 1 had.
cc_library(
    name = "headers",
    hdrs = PUBLIC_HEADERS,
    visibility = [
        "//:programs",
        "//base:__subpackages__",
        "//client:__subpackages__",
        "//rpc:__subpackages__",
        "//server:__subpackages__",
        "//shard:__subpackages__",
        "//store:__subpackages__",
    ],
    deps = [
        ":prefixed_headers",
        "@system//:absl",
    ],
)

library(
    name = "shard",
    srcs = [
        "describe.cc",
        "dtype.cc",
        "piece.cc",
        "value.cc",
    ],
    hdrs = [
        "describe.h",
        "limits.h",
        "parts.h",
    ],
    visibility = [
        "//:programs",
        "//client:__subpackages__",
        "//server:__subpackages__",
        "//shard:__subpackages__",
        "//store:__subpackages__",
    ],
    deps = [
        ":headers",
        "//base",
        "@system//:absl",
    ],
    alwayslink = True,
)
